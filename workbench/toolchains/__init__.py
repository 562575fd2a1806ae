"""Compilers, the build cache, and reading machine code."""
