"""Immutable stores of experience."""
