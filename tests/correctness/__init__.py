"""The accuracy suite."""
