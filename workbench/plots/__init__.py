"""Plots of results. Each takes Results or their DataFrame, and gives a plain plotly Figure."""

from workbench.plots.grid import heatmap
from workbench.plots.shapes import speedups

__all__ = ["heatmap", "speedups"]
