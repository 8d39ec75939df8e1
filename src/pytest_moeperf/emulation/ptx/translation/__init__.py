"""Turning the text of PTX into a table of C functions, which the C code in ../machine runs."""
