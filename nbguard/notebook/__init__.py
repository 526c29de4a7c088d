"""Magics, cell execution and widgets: a thin layer over the engine."""
