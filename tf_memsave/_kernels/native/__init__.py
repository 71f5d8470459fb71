"""The built-in cells in C, for float32 and bfloat16 on a CPU. The sources are in `c/`."""
