"""Side-by-side timings. `python -m benchmarks --help` says how to run them."""
