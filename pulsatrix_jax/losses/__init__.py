"""Losses and action distributions."""
