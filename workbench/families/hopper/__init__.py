"""CUDA C++ kernels for H100 and H200: TMA, wgmma and warp specialisation."""
