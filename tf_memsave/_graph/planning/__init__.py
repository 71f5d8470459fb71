"""Plans recomputation on plain data. Nothing here needs TensorFlow."""
