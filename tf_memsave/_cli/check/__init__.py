"""`tf-memsave check`: compares this package with stock Keras on the device at hand."""
