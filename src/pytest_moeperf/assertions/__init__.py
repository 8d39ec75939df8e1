"""Checks of a user's own tensors, which put them in the suite's terms and call its reference and its verdict."""
