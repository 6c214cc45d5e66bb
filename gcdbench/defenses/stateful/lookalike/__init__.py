"""Lookalike, an experimental stateful defense."""
