"""Decides which loops of a step are tried, and remembers what became of each."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import tensorflow as tf

from tf_memsave._analysis.tolerance import leaving_alone
from tf_memsave._tf import internals
from tf_memsave._tf.aliases import Tensors
from tf_memsave._tf.hooks import own_work
from tf_memsave._trace.loops.replace import on_engine
from tf_memsave._trace.loops.traced_while import LeftAlone, TracedWhile

_objection: contextvars.ContextVar[str | None] = contextvars.ContextVar("objection", default=None)


@contextlib.contextmanager
def objecting(reason: str) -> Iterator[None]:
    """Has the loops that this thread makes meanwhile left alone, for this `reason`."""
    token = _objection.set(reason)
    try:
        yield
    finally:
        _objection.reset(token)


def is_objecting() -> bool:
    return _objection.get() is not None


class LoopPass:
    """The pass over one trace of a step.

    Attributes:
        own_graphs: the step's graph, and those of the functions that are traced for it alone.
        changed_graphs: those in which a loop has been put on the engine.
        left_alone: why each watched loop that stays a While op does, by its name, and why each
            recurrent layer that runs Keras' own loop does.
    """

    def __init__(self, graph: tf.Graph) -> None:
        self._root = graph
        self.own_graphs = {graph}
        self.changed_graphs: set[tf.Graph] = set()
        self.left_alone: dict[str, str] = {}

    def run(
        self,
        name: str,
        starts: Tensors,
        cond: tf.Graph,
        body: tf.Graph,
        as_while: Callable[[Tensors], Tensors],
        objection: str | None,
    ) -> Tensors | None:
        """The results of the loop on the engine, or None if it is to stay a While op.

        `as_while` makes that op, from other starts if need be. `objection` is the caller's reason
        to leave the loop alone, if it has one.
        """
        if not (self._is_part_of_step(body) and self._is_watched(starts)):
            return None
        reason = "tf_memsave could not analyse it"
        with leaving_alone(f'the op "{name}" (While)'):
            try:
                if objection := objection or _objection.get():
                    raise LeftAlone(objection)
                with own_work(), tf.name_scope(f"{name}/"):
                    results = on_engine(TracedWhile(name, starts, cond, body), as_while)
                self.changed_graphs.add(tf.compat.v1.get_default_graph())
                return results
            except LeftAlone as refusal:
                reason = str(refusal)
        self.left_alone[name] = f'The loop "{name}" is left alone, because {reason}.'
        return None

    def note_keras_loop(self, layer: str, reason: str) -> None:
        subject = f'The layer "{layer}"'
        self.left_alone[subject] = f"{subject} runs Keras' own loop, because {reason}."

    def _is_part_of_step(self, graph: tf.Graph) -> bool:
        """Other graphs are gradients, are thrown away, or are kept for callers outside the step."""
        while graph is not self._root:
            if not (graph in self.own_graphs or internals.is_forward_control_flow(graph)):
                return False
            graph = graph.outer_graph
        return True

    def _is_watched(self, starts: Tensors) -> bool:
        # A tape does not watch the arguments of an inner graph, only those of the op that runs it.
        is_inner = tf.compat.v1.get_default_graph() is not self._root
        return internals.is_watched(starts) or (is_inner and internals.is_any_tape_active())
