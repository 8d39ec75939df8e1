"""What to run, described without any tensors."""
