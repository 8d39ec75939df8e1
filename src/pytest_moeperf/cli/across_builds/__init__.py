"""What `ab`, `history` and `bisect` share, since each runs the same benchmarks on several builds."""
