"""Reads the real memory and time of running code."""
