"""What is read from a real model: one layer of its checkpoint, and its recorded routing."""
