"""Compiling CUDA C++, and the runtime that its host code calls."""
