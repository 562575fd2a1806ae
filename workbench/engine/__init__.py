"""Measures the cells it is given: compile pool, workers, checking and timing."""
