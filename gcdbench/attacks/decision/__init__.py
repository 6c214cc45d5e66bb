"""Decision-based (hard-label) attacks, which use only the served label."""
