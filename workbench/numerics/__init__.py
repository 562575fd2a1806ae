"""Seeded inputs, references and the error check, on NumPy arrays or torch tensors."""
