"""What the analysis does not understand must not stop a step, nor the planning of the rest."""

import warnings

import keras
import pytest
import tensorflow as tf

import tf_memsave as ms
from tests.steps import assert_close, assert_same_when_rewritten, gradient_step, mlp, normal
from tf_memsave._ops import histories, table
from tf_memsave._schedule.steps.planner import StepPlanner


def test_a_ctc_loss_is_planned_although_its_loops_are_legacy_functions():
    labels = tf.constant([[1, 2, 3]] * 16)

    def make_step():
        model = mlp(depth=24, width=32)

        def step(x):
            with tf.GradientTape() as tape:
                logits = tf.reshape(model(x), [16, 16, 32])[..., :4]
                loss = keras.losses.CTC()(labels, logits)
            return tape.gradient(loss, model.trainable_weights)

        return step

    assert_same_when_rewritten(make_step, normal(256, 32))


def step_with_a_strange_op_and_a_loop():
    model = mlp()

    def strange(x, training):
        h = tf.math.erf(model(x), name="strange")
        return tf.while_loop(lambda h: True, lambda h: [tf.sin(h)], [h], maximum_iterations=1)[0]

    strange.trainable_weights = model.trainable_weights
    return gradient_step(strange)


@pytest.mark.parametrize(
    ("module", "function", "name"),
    [(table, "seconds_of", "strange"), (histories, "examine", "while")],
)
def test_an_op_that_cannot_be_analysed_is_named_once_and_the_rest_is_planned(
    monkeypatch, module, function, name
):
    original = getattr(module, function)

    def failing(op, *args):
        if op.name == name:
            raise KeyError("unheard of")
        return original(op, *args)

    monkeypatch.setattr(module, function, failing)
    with pytest.warns(UserWarning) as caught:
        assert_same_when_rewritten(step_with_a_strange_op_and_a_loop, normal(256, 8))
    [message] = [str(w.message) for w in caught if "cannot analyse" in str(w.message)]
    assert message.startswith(f'tf_memsave cannot analyse the op "{name}"')
    assert "unheard of" in message


def test_a_step_that_cannot_be_planned_runs_as_it_is(monkeypatch):
    monkeypatch.setattr(StepPlanner, "by_default", lambda self: 1 / 0)
    step, x = gradient_step(mlp()), normal(256, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(ms.checkpoint_gradients(step)(x), step(x))
    assert any(str(w.message).startswith("tf_memsave cannot analyse the graph") for w in caught)
