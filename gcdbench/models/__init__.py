"""Where a model comes from: architectures, weights, files, services and training."""
