"""Plots, animations and the HTML of a run."""
