"""`convert`, `checkpoint_gradients`, `inspect` and `mark`."""
