"""Metrics of a defense other than the attack success rate."""
