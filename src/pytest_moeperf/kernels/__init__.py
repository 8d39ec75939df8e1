"""Adapters: the base class, the registry, and the built-in kernels of each library."""
