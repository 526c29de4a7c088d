"""Gathers evidence without running the model."""
