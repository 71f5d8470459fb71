"""The native kernel's rate of products, as a share of the processor's peak."""
