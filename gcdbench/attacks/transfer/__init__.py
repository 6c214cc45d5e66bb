"""Attacks that use the gradients of surrogate models."""
