"""The command that sets the native kernel beside the processor's peak. No time is judged."""

import re
import shutil

import pytest

from benchmarks.kernel_rate import __main__ as kernel_rate
from tests import compilers
from tf_memsave._kernels.native import library


def test_each_instruction_set_gets_a_row(capsys):
    if "avx2" not in getattr(library.load(), "instruction_sets", []):
        pytest.skip("It needs the native kernel and AVX2.")
    if not shutil.which("cc"):
        compilers.skip_outside_ci("It needs a C compiler.")
    assert kernel_rate.main(["--turns=1", "--cell=GRU", "--features=3", "--units=5"]) is None
    rows = re.findall(r"\| (\w+) \| \d+(?: \| \d+ \(\d+%\)){2} \|", capsys.readouterr().out)
    assert set(rows) == {*library.require().instruction_sets} - {"baseline"}


def test_it_says_why_there_is_nothing_to_measure(monkeypatch):
    monkeypatch.setenv("TF_MEMSAVE_NATIVE", "0")
    assert "TF_MEMSAVE_NATIVE=0" in kernel_rate.main([])
