"""Private TensorFlow and Keras symbols that the replay package needs."""

from tensorflow.compiler.tf2xla.ops import gen_xla_ops

optimization_barrier = gen_xla_ops.xla_optimization_barrier
