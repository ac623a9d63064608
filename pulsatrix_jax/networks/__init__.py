"""Default networks for any spaces, calls of any network, and the optimizer step."""
