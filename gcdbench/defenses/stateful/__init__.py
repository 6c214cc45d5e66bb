"""Stateful defenses: they compare each query with a history of queries and may reject it."""
