"""The tables of the GCD paper: published values, measured values, and their agreement."""
