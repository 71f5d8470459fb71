"""Puts a stock recurrent layer on the loop engine, if it gives Keras' own results there.

Any other runs Keras' loop, which the loop pass then meets like any While op.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_memsave._kernels.cells import keras_cells
from tf_memsave._loops.options import LoopOptions
from tf_memsave._ops.histories import NOMINAL_LENGTH
from tf_memsave._program import randomness
from tf_memsave._schedule import costs
from tf_memsave._tf.shapes import dimensions
from tf_memsave._trace import replaying
from tf_memsave._trace.loops import sizes
from tf_memsave._trace.loops.traced_while import LeftAlone
from tf_memsave.layers._call import RecurrentCall, Results
from tf_memsave.layers._general_path import TracedCell, call_cell_first
from tf_memsave.layers._inner_loop import as_keras_returns, forgetting_masks_on_error
from tf_memsave.layers._keras_loop import may_unroll, run_keras_loop
from tf_memsave.layers._tuned_path import check_shapes, run_tuned, uses_cudnn


@tf.autograph.experimental.do_not_convert
def inner_loop(
    layer: keras.layers.RNN,
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: Any,
    as_stock: Callable[[], Any],
) -> tuple[Any, str | None]:
    """Returns what `as_stock` would, and why Keras' own loop computes that, if it does."""
    call = None
    with forgetting_masks_on_error(layer):
        try:
            steps_mask = _for_steps(mask, sequences, layer)
            call = RecurrentCall(
                layer, sequences, initial_state, steps_mask, training, LoopOptions()
            )
            run = _tuned(call) or _general(call)
        except LeftAlone as refusal:
            reason = str(refusal)
        except Exception as error:  # If the fault is the user's, Keras is about to raise it too.
            reason = _as_clause(error)
        else:
            return as_keras_returns(call, run()), None
        if call is None or call.first_result is None:
            return as_stock(), reason
        return run_keras_loop(call, initial_state, mask), reason


def _for_steps(mask: Any, sequences: tf.Tensor, layer: keras.layers.RNN) -> Any:
    """Keras' rolled loop stops at the end of the sequences, even if the mask goes on."""
    mask = keras.tree.flatten(mask)[0]
    if mask is None or layer.unroll:
        return mask
    mask, steps = tf.convert_to_tensor(mask), dimensions(sequences)[1]
    if mask.shape.rank is None or mask.shape.rank < 2:
        raise LeftAlone(f"its mask has the shape {mask.shape}")
    if mask.shape[1] is not None and mask.shape[1] == sequences.shape[1]:
        return mask
    return mask[:, -steps:] if layer.go_backwards else mask[:, :steps]


def _tuned(call: RecurrentCall) -> Callable[[], Results] | None:
    layer = call.layer
    if layer.unroll and not may_unroll(layer) and call.mask is not None:
        raise LeftAlone("Keras zeroes other steps when it unrolls backwards")
    if call.sequences.shape[0] == 1 and any(x.shape[:1] != [1] for x in call.state):
        raise LeftAlone("its states may share one sequence")
    configs = keras_cells.configs_of(layer.cell, call.training)
    on_cudnn = uses_cudnn(call, configs)
    if configs is None:
        return None
    check_shapes(call)
    return functools.partial(run_tuned, call, configs, on_cudnn)


def _general(call: RecurrentCall) -> Callable[[], Results]:
    if call.layer.unroll:
        raise LeftAlone("it is unrolled, which runs the Python of its cell at each step")
    # A cell may tell one row from that row repeated, as its dropout does.
    if not all(sizes.has_rows_of(state, call.sequences) for state in call.state):
        raise LeftAlone("its initial state may have another batch size than its sequences")
    graph = tf.compat.v1.get_default_graph()
    start = graph.num_operations()
    first = call_cell_first(call)
    # Judged by this call, a cell that is refused runs its Python no more often than in Keras.
    if reason := replaying.obstacle(graph.get_operations()[start:], {}, _seeded):
        raise LeftAlone(reason)
    return TracedCell(call, first).run


def _seeded(op: tf.Operation, _: None) -> str | None:
    reason = f"its cell has a seeded {op.type}, whose draws must stay the same"
    return reason if randomness.is_seeded(op) else None


def _as_clause(error: Exception) -> str:
    """The error's first sentence, without the traceback that AutoGraph puts before it."""
    message = str(error).rpartition("Error: ")[2].strip()
    return f"it cannot run as a checkpointed loop ({message.partition('. ')[0].rstrip('.')})"


def gains_nothing_forward(
    layer: keras.layers.RNN, sequences: Any, initial_state: Any, batch: int | None
) -> bool:
    """On the engine any cell but an LSTM's or a GRU's may compile for each batch size."""
    if isinstance(layer, keras.layers.LSTM | keras.layers.GRU) or not tf.is_tensor(sequences):
        return False
    rows = [sequences.shape[2:], *(x.shape[1:] for x in keras.tree.flatten(initial_state))]
    lengths = sequences.shape[0] or batch or NOMINAL_LENGTH, sequences.shape[1] or math.inf
    values = math.prod(lengths) * max(row.num_elements() or math.inf for row in rows)
    return values * sequences.dtype.size < costs.NEGLIGIBLE_BYTES
