"""Real pytest in a subprocess, for the commands that need a project's benchmarks or the accuracy sweep."""
