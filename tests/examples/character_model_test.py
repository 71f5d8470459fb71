import pathlib
import tempfile

import numpy as np
import pytest
from absl.testing import absltest, parameterized

from examples import character_model
from tests import processes

_TEXT = "the quick brown fox\n" * 20


@pytest.mark.slow
class CharacterModelTest(parameterized.TestCase):
    @parameterized.named_parameters(("dynamic", False), ("static", True))
    def test_learns_as_stock_keras_does(self, static):
        settings = character_model.Settings(6, 4, units=16, updates=30, static=static)
        ours = character_model.train(_TEXT, settings)
        stock = character_model.train(_TEXT, settings, stock=True)
        np.testing.assert_allclose(ours.losses, stock.losses, rtol=1e-3)
        self.assertLess(ours.losses[-1], 0.8 * ours.losses[0])

    def test_command_trains_on_a_windows_file_and_continues_a_prompt(self):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "fox.txt")
        path.write_text(_TEXT, "utf-16", newline="\r\n")
        options = "--length=24 --batch_size=8 --units=32 --updates=120 --compare --prompt=the"
        output = processes.run_python(
            "-m", "examples.character_model", f"--text={path}", *options.split()
        )
        self.assertRegex(output, r"stock Keras +tf_memsave\nGrowth of the process +\d+ MiB +\d+")
        self.assertRegex(output, r"Loss at step 10 +[\d.]+ +[\d.]+\n\nAfter 120 steps")
        self.assertIn("brown fox\nthe quick", output)

    @parameterized.parameters(
        ({"length": 400}, "400 characters, too few for --length=400"),
        ({"length": 8, "prompt": "the zoo"}, "--prompt has 'z'"),
    )
    def test_refuses(self, settings, message):
        with self.assertRaisesRegex(ValueError, message):
            character_model.check_text(_TEXT, character_model.Settings(**settings))


if __name__ == "__main__":
    absltest.main()
