"""Jittable environments, their batched form, and rollouts."""
