# Third-party packages come from the Python on PATH, so activate an environment that has the `test`
# extra, then: bazel test --test_env=PATH //...

NATIVE_LIBRARY = "tf_memsave/_kernels/native/libmemsave.abi3.so"

# The flags are those of setup.py.
cc_binary(
    name = NATIVE_LIBRARY,
    srcs = glob(["tf_memsave/_kernels/native/c/*"]),
    copts = [
        "-std=gnu11",
        "-O2",
        "-fno-fast-math",
        "-ffp-contract=fast",
        "-fno-math-errno",
        "-fvisibility=hidden",
        "-pthread",
    ],
    linkopts = [
        "-ldl",
        "-pthread",
    ],
    linkshared = True,
)

py_library(
    name = "library",
    srcs = glob(["tf_memsave/**/*.py"]),
    data = [
        "tf_memsave/py.typed",
        NATIVE_LIBRARY,
    ],
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_library(
    name = "example_library",
    srcs = glob(["examples/*.py"]),
    deps = [":library"],
)

EXAMPLE_HELPERS = [
    "examples/__init__.py",
    "examples/csv_series.py",
    "examples/text_files.py",
]

[
    py_binary(
        name = source[len("examples/"):-len(".py")],
        srcs = [source],
        deps = [":example_library"],
    )
    for source in glob(
        ["examples/*.py"],
        exclude = EXAMPLE_HELPERS,
    )
]

py_library(
    name = "benchmark_library",
    srcs = glob(["benchmarks/**/*.py"]),
    data = ["benchmarks/xla_gpu/compiler.cc"],
    deps = [":library"],
)

py_binary(
    name = "benchmark",
    srcs = ["benchmarks/__main__.py"],
    main = "benchmarks/__main__.py",
    deps = [":benchmark_library"],
)

py_library(
    name = "test_library",
    testonly = True,
    srcs = glob(["tests/**/*.py"]),
    data = [
        "CHANGELOG.md",
        "README.md",
        "pyproject.toml",
        "setup.cfg",
        "setup.py",
    ] + glob([
        "docs/**",
        "tests/fixtures/**",
        "tests/stand_in_gpu/*.cc",
        "tf_memsave/_kernels/native/c/*",
    ]),
    deps = [
        ":benchmark_library",
        ":example_library",
    ],
)

[
    py_test(
        name = source[len("tests/"):-len(".py")],
        timeout = "long",
        srcs = ["tests/run_pytest.py"],
        args = [
            source,
            "-m",
            "'not zoo'",
        ],
        main = "tests/run_pytest.py",
        deps = [":test_library"],
    )
    for source in glob(["tests/**/*_test.py"])
]
