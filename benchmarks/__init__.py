"""Measurements of speed and memory. `python -m benchmarks` makes the published kernel figures."""
