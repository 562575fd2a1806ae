"""The controls that choose a sweep."""
