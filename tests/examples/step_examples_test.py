"""The examples of `checkpoint_gradients` and `convert` run."""

import pytest
from absl.testing import absltest, parameterized

from tests import processes


@pytest.mark.slow
class StepExamplesTest(parameterized.TestCase):
    @parameterized.parameters("--nounroll", "--unroll")
    def test_custom_step(self, loop):
        flags = ["--steps=17", "--batch_size=2", "--units=2", "--updates=2", loop]
        output = processes.run_module("examples.custom_step", *flags)
        self.assertRegex(output, r"(?s)Checkpointed loops.*update 2: loss \d")

    def test_converted_fit(self):
        flags = ["--blocks=3", "--batch_size=1024", "--epochs=1"]
        output = processes.run_module("examples.converted_fit", *flags)
        self.assertRegex(output, r"(?s)Peak of the step.*accuracy: \d")


if __name__ == "__main__":
    absltest.main()
