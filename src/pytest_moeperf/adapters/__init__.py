"""The built-in adapters: a package for each library, which uses only the public API and its neighbours here.

Each package lists its `KERNELS`. An entry is a class, or a class and the attributes that make it another kernel.
"""
