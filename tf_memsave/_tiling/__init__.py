"""Finds the regions in which huge tensors can be computed a chunk at a time. It edits no graph.

It works on the graph with its gradient in it. Each rule then only has to say that an op gives the
same values on chunks, and tapes, custom gradients and metrics need no care of their own.
"""
