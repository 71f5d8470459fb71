"""The examples in docstrings, the README and docs/ run as they are written."""

import doctest
import importlib
import linecache
import os
import pathlib
import re
import runpy
import tempfile
import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_memsave as ms

_ROOT = pathlib.Path(__file__).parent.parent
_PAGES = [_ROOT / "README.md", _ROOT / "CHANGELOG.md", *sorted(_ROOT.glob("docs/**/*.md"))]
_PYTHON_BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_LOCAL_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)")
_HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
_INTERNAL_WORD = re.compile(r"\b(?:reserves?|spans?|stand-ins?|engine)\b", re.IGNORECASE)


def _name(path):
    return path.relative_to(_ROOT).as_posix()


def _containing(text, paths):
    return [(_name(path), path) for path in paths if text in path.read_text("utf-8")]


def _prose(path):
    return _PYTHON_BLOCK.sub("", path.read_text("utf-8"))


def _anchors(path):
    titles = _HEADING.findall(_prose(path))
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.usefixtures("source_lines")
class ExamplesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder)
        self.addCleanup(keras.config.set_dtype_policy, keras.config.dtype_policy())
        keras.utils.set_random_seed(0)

    @parameterized.named_parameters(_containing(">>> ", sorted(_ROOT.glob("tf_memsave/**/*.py"))))
    def test_docstrings_of(self, path):
        name = _name(path).removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        names = {"tf": tf, "keras": keras, "np": np, "ms": ms}
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        runner, failures = doctest.DocTestRunner(verbose=False, optionflags=flags), []
        for docstring in doctest.DocTestFinder().find(importlib.import_module(name), globs=names):
            # AutoGraph crashes on a function whose source is in no file and not in this cache.
            for index, example in enumerate(docstring.examples):
                file = f"<doctest {docstring.name}[{index}]>"
                lines = example.source.splitlines(keepends=True)
                linecache.cache[file] = (len(example.source), None, lines, file)
            runner.run(docstring, out=failures.append)
        self.assertGreater(runner.tries, 0)
        if failures:
            self.fail("".join(failures))

    @parameterized.named_parameters(_containing("```python", _PAGES))
    def test_python_blocks_of(self, path):
        text = path.read_text("utf-8")
        # Prose becomes blank lines: AutoGraph can read the file, and tracebacks match the page.
        lines = [""] * len(text.splitlines())
        for block in _PYTHON_BLOCK.finditer(text):
            code = textwrap.dedent(block[1]).splitlines()
            start = text.count("\n", 0, block.start(1))
            lines[start : start + len(code)] = code
        script = pathlib.Path(f"{path.stem}_page.py").absolute()
        script.write_text("\n".join(lines) + "\n", "utf-8")
        self.assertNotEmpty("".join(lines))
        runpy.run_path(str(script), run_name="__main__")


class PagesTest(parameterized.TestCase):
    @parameterized.named_parameters((_name(path), path) for path in _PAGES)
    def test_links_lead_somewhere_in(self, path):
        for file, anchor in _LOCAL_LINK.findall(_prose(path)):
            target = path.resolve().parent / (file or path.name)
            self.assertTrue(target.exists(), file)
            if anchor:
                self.assertIn(anchor, _anchors(target), file)

    @parameterized.named_parameters(
        (_name(path), path) for path in _PAGES if path.stem not in ("benchmarks", "contributing")
    )
    def test_internal_words_stay_out_of(self, path):
        self.assertEmpty(_INTERNAL_WORD.findall(_prose(path)))


if __name__ == "__main__":
    absltest.main()
