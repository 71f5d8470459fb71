"""`tf-memsave check` on a CPU. tests/stand_in_gpu runs all its cases on the stand-in GPU."""

import dataclasses

import keras
import pytest
import tensorflow as tf

from tf_memsave._cli import command_line
from tf_memsave._cli.check import cases, command
from tf_memsave.layers import _recurrent

_RNN = next(case for case in cases.CASES if case.name == "SimpleRNN")


def run(monkeypatch, capsys, *chosen):
    monkeypatch.setattr(command, "CASES", chosen)
    status = command_line.main(["check", "--steps", "20"])
    return status, *capsys.readouterr()


def test_it_reports_agreement_and_the_versions(monkeypatch, capsys):
    status, out, _ = run(monkeypatch, capsys, _RNN)
    assert status == 0
    assert all(text in out for text in ("| agrees", tf.__version__, keras.__version__))


def test_a_gradient_that_is_one_percent_off_fails_and_so_does_an_error(monkeypatch, capsys):
    right = _recurrent.checkpointed_inner_loop

    def wrong(*args):
        last, *others = right(*args)
        return 1.01 * last - tf.stop_gradient(0.01 * last), *others

    monkeypatch.setattr(_recurrent, "checkpointed_inner_loop", wrong)
    broken = dataclasses.replace(_RNN, name="broken", layer_options={"memory_budget": 1})
    status, out, err = run(monkeypatch, capsys, broken, _RNN)
    assert status == 1
    assert all(text in out for text in ("| ERROR", "| DIFFERS", "Failed: broken; SimpleRNN."))
    assert "is too small" in err


@pytest.mark.slow
def test_every_case_passes():
    assert command_line.main(["check", "--steps", "70"]) == 0
