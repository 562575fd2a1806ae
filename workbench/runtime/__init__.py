"""Calling tuned kernels from PyTorch, and watching the GEMMs that it runs."""
