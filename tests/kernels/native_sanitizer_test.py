"""Builds the native library with AddressSanitizer, and runs the tests of its ops on that."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from tests import compilers

CHECKOUT = pathlib.Path(__file__).parents[2]
TESTS = "native_ops_test.py", "script_ops_test.py"


@pytest.mark.slow
def test_the_ops_stay_within_their_memory(tmp_path):
    if sys.platform != "linux" or not shutil.which("gcc"):
        compilers.skip_outside_ci("It needs gcc on Linux.")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        compilers.skip_outside_ci("This gcc has no AddressSanitizer.")
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(CHECKOUT / "tf_memsave", tmp_path / "tf_memsave", ignore=unbuilt)
    for name in (
        "setup.py",
        "setup.cfg",
        "README.md",
        *(f"tests/kernels/{test}" for test in TESTS),
    ):
        shutil.copy(CHECKOUT / name, tmp_path)

    def run(*arguments, **variables):
        env = {**os.environ, "PYTHONPATH": os.pathsep.join([".", *sys.path]), **variables}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
        return done.stdout

    run("setup.py", "build_ext", "--inplace", CC="gcc", CFLAGS="-fsanitize=address")
    [library] = tmp_path.glob("tf_memsave/**/*.so")
    assert b"__asan_report_store" in library.read_bytes()
    output = run(
        *("-m", "pytest", "-q", "--capture=no", *TESTS),
        # The sanitizer has to find the C++ library when it starts.
        LD_PRELOAD=f"{runtime} libstdc++.so.6",
        ASAN_OPTIONS="detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0",
        # oneDNN's allocator would cut tensors from large blocks, which hides overruns.
        TF_ENABLE_ONEDNN_OPTS="0",
        TF_MEMSAVE_NATIVE="1",
    )
    assert "passed" in output and "skipped" not in output
