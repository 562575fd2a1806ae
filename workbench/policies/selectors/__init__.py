"""How a fitted policy ranks kernels for a shape: a table, a tree or a cost model."""

from workbench.policies.selectors.model import ModelSelector
from workbench.policies.selectors.table import TableSelector
from workbench.policies.selectors.tree import TreeSelector

Selector = TableSelector | TreeSelector | ModelSelector
