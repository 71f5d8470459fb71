"""The models. Each function builds one, on stock Keras or on this package, from fixed seeds."""
