"""All that differs between the formats of checkpoints, and of runs."""
