"""Gathers evidence by running the real training loop."""
