"""Makes user code safe to run twice."""
