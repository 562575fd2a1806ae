"""The JupyterLab panel."""
