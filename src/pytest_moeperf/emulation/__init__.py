"""Hardware that is played by the CPU: AMX tiles, and the PTX of NVIDIA's GPUs."""
