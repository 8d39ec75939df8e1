"""What the adapters of several libraries have in common."""
