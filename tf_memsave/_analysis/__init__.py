"""Describes a graph as plain data, with one system of sizes."""
