"""Tables of stored results, and their output formats."""
