"""Reversible changes to the live objects."""
