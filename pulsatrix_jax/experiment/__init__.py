"""The host side of a run: progress, files and plots."""
