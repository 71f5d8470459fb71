"""Forward and backward of one segment for the built-in Keras cells."""
