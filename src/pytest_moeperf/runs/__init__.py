"""Saved runs, and comparisons of them. None of this needs torch."""
