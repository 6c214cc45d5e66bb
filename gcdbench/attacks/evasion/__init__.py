"""Attacks that evade the query rejection of stateful defenses."""
