"""Results on disk. Nothing here imports torch."""
