"""What the commands of `moeperf` do, one to a file. Each is a thin caller of the runner."""
