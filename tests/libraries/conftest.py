from own_runs import outside_xdist  # noqa: F401
