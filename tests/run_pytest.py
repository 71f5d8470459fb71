"""Bazel's way into a test file: through pytest, so that conftest.py applies."""

import sys

import pytest

if __name__ == "__main__":
    sys.exit(pytest.main(["-p", "no:cacheprovider", *sys.argv[1:]]))
