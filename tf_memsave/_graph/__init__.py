"""Analyses a traced step, plans what to recompute, rewrites the graph and reports."""
