"""Edits a graph so that it runs a plan."""
