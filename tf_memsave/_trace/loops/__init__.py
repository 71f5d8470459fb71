"""Runs a plain loop on the engine, in place of the While op that TensorFlow is about to make."""
