"""Assembles tables and figures into the outputs that users read."""
