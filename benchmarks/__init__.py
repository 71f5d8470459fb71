"""Every workload beside its baselines and peers: `python -m benchmarks --help`."""
