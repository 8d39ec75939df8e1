"""What every other package builds on: errors, units, the machine, declared arithmetic and the row."""
