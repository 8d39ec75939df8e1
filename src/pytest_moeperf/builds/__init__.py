"""Commits and interpreters, made ready to be measured."""
