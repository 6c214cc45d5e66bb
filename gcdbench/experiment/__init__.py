"""A cell of a sweep: its settings, its key, and computing what the store lacks."""
