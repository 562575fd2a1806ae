"""What the notebooks in `notebooks/benchmarks/` call. No part of the public surface."""
