"""Seats on the workers of a Dask cluster. Only `connection` imports Dask, and only when it is used."""
