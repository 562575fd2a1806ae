"""Frozen descriptions of problems, configs, hardware and readings. Nothing here imports a heavy package."""
