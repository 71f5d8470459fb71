"""The one driver: capture a graph, search for a plan, and emit it."""
