"""`lite run --profile`: where a run's time and memory went."""
