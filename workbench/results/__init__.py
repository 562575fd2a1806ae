"""The result store, and queries on it as DataFrames."""
