"""Saved runs. Nothing here needs torch."""
