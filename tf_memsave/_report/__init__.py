"""Tells what a plan does: as data, as a table, as a page and as plots."""
