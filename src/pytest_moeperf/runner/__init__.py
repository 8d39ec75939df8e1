"""Running cases against kernels, with no pytest in sight."""
