"""Verdicts on defenses, and the recommendation and CI check that follow from them."""
