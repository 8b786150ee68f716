# Third-party packages come from the `python3` on PATH. See docs/development.md.

py_library(
    name = "sharding_policies",
    srcs = glob(["sharding_policies/**/*.py"]),
    data = ["sharding_policies/py.typed"],
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_library(
    name = "checkpoint_io",
    srcs = glob(["checkpoint_io/**/*.py"]),
    data = ["checkpoint_io/py.typed"],
    visibility = ["//visibility:public"],
    deps = [":sharding_policies"],
)

py_binary(
    name = "shardwright",
    srcs = ["bazel/shardwright.py"],
    legacy_create_init = False,
    deps = [":checkpoint_io"],
)

[
    py_test(
        name = name + "_test",
        size = "medium",
        srcs = glob(["harness/*.py", "tests/**/*.py"]),
        args = [path],
        data = glob(["tests/**/format*/*"]) + ["pyproject.toml"],
        legacy_create_init = False,
        main = "tests/bazel_main.py",
        deps = [":checkpoint_io"],
    )
    for name, path in {
        "format": "tests/checkpoint_io/bundle",
        "policies": "tests/sharding_policies",
    }.items()
]
