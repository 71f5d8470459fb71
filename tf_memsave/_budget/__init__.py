"""How many bytes a batch has on a device: "auto", XLA's trials, and each batch as it comes."""
