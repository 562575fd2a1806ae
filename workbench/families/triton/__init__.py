"""Portable GEMM kernels in Triton, for NVIDIA and AMD GPUs."""
