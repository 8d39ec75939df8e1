"""The accuracy suite and the benchmarks, which the wheel ships here: `pytest --pyargs pytest_moeperf.suite`."""
