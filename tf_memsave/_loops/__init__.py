"""The loop engine: runs a checkpoint plan over the segments of a loop."""
