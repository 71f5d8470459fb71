"""Budgets and checkpoint plans: plain Python, no TensorFlow."""
