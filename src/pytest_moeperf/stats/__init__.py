"""Intervals, ties, and the rules for when to stop measuring."""
