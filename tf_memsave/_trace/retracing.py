"""Traces a function again for a caller that cannot use the step in it as that was traced.

Chunks have no gradient, and XLA has no native kernel. Under a tape the chunk pass declines, and
under XLA the layers take other kernels. The first trace goes on serving all other callers.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_memsave._measuring import host
from tf_memsave._tf import export, internals
from tf_memsave._tf.hooks import Hook

# The graphs that hold a step or call one, and whether that has chunks.
_has_chunks: weakref.WeakKeyDictionary[tf.Graph, bool] = weakref.WeakKeyDictionary()


@functools.cache
def watch_traces() -> None:
    """For the rest of the process, since a trace may be called at any time."""
    Hook(*internals.TRACE_MAKER, _make_trace).__enter__()
    Hook(*internals.TRACE_CALL, _call_trace).__enter__()


def note_step(graph: tf.Graph, has_chunks: bool = False) -> None:
    while isinstance(graph, internals.FuncGraph):
        _has_chunks[graph] = has_chunks or _has_chunks.get(graph, False)
        graph = graph.outer_graph


def _make_trace(make: Callable[..., Any], *args: Any) -> Any:
    trace = make(*args)
    if trace.graph in _has_chunks:
        trace.memsave_is_new = True
        trace.memsave_again = functools.partial(internals.trace_again, make, *args)
        trace.memsave_under_tape = functools.cache(trace.memsave_again)
    return trace


def _call_trace(call: Callable[..., Any], trace: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(trace, "memsave_again") or internals.in_save_context():
        return call(trace, *args, **kwargs)
    has_chunks, is_eager = _has_chunks[trace.graph], tf.executing_eagerly()
    is_unfit = has_chunks and internals.is_any_tape_active()
    if is_unfit or (
        not is_eager and internals.in_xla_context() and not export.can_compile(trace.graph)
    ):
        other = trace.memsave_under_tape() if is_eager else trace.memsave_again()
        return call(other, args[0], other.captured_inputs)
    if not is_eager:
        note_step(tf.compat.v1.get_default_graph(), has_chunks)
    elif vars(trace).pop("memsave_is_new", False):
        results = call(trace, *args, **kwargs)
        host.trim_heaps()  # Planning and Grappler leave free pages where no tensor is made.
        return results
    return call(trace, *args, **kwargs)
