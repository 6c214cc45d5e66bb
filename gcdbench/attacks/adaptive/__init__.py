"""Adaptive attacks, which wrap another attack to counter a defense's noise or distortion."""
