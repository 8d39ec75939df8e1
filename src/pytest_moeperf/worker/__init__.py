"""The process that kernels run in, and the way to talk to it. Its half needs only torch and numpy."""
