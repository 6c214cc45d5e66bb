"""Images and labels: from memory, from the built-in datasets, or from directories."""
