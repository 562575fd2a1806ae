"""CK-Tile's universal GEMM on AMD GPUs, and the tile rules that it shares with the MX GEMM."""
