"""Builds the native kernel. All else is in setup.cfg."""

import glob

from setuptools import Extension, setup

FOLDER = "tf_memsave/_kernels/native/c"

# It is a TensorFlow op library and calls nothing in Python, so one wheel serves every version.
library = Extension(
    "tf_memsave._kernels.native.libmemsave",
    sources=sorted(glob.glob(f"{FOLDER}/*.c")),
    depends=sorted(glob.glob(f"{FOLDER}/*.h")),
    # These come after the user's CFLAGS. Fast math would lose NaNs and break the exponential.
    extra_compile_args=[
        *("-std=gnu11", "-O2", "-g0", "-fno-fast-math", "-ffp-contract=fast"),
        *("-fno-math-errno", "-fvisibility=hidden", "-pthread"),
    ],
    extra_link_args=["-pthread"],
    libraries=["dl"],
    py_limited_api=True,
    # With no compiler the install goes on, and the layers run on XLA.
    optional=True,
)

setup(ext_modules=[library], options={"bdist_wheel": {"py_limited_api": "cp310"}})
