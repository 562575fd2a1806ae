"""The panel's tabs."""
