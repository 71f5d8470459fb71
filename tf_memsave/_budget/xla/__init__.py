"""Holds a step's budget under XLA, which fuses, copies and orders ops in its own way."""
