"""Likelihoods of TensorFlow Probability's state-space models in little memory."""

from tf_memsave.probability._log_prob import log_prob

__all__ = ["log_prob"]
