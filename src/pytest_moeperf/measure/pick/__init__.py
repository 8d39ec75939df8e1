"""`moeperf pick`: `picker` times and checks the `offers`, and its `results` give the `rows` and the `findings`."""
