"""Builds the loops that run regions a chunk at a time."""
