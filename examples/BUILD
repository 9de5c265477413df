load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_test")
load(":defs.bzl", "SMALL_EXAMPLES")

# Each example checks its own result, and tests/examples runs these as tests.
[
    cc_binary(
        name = name,
        srcs = [name + ".cpp"],
        copts = ["-Og"],
        visibility = ["//tests:__subpackages__"],
        deps = [
            "//:compiled",
            "//:eigen",
            "//examples/policies",
        ],
    )
    for name in SMALL_EXAMPLES
]

# tests/mpi starts it.
cc_binary(
    name = "mpi",
    srcs = ["mpi.cpp"],
    copts = ["-Og"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//:compiled",
        "//:mpi",
    ],
)

[cc_test(
    name = name,
    size = "small",
    srcs = [name + ".cpp"],
    copts = ["-O0"],  # The work is libtorch's, and this compiles fastest.
    tags = ["unsanitized"],
    deps = [
        "//:compiled",
        "//:torch",
    ],
) for name in [
    "libtorch",
    "split_libtorch",
]]

# tools/llama_check compares it with transformers.
cc_binary(
    name = "import_gpt2",
    srcs = ["import_gpt2.cpp"],
    copts = ["-O0"],
    deps = [
        "//:compiled",
        "//:torch",
        "@ddp_cli11//:cli11",
        "@ddp_json//:json",
    ],
)

# tools/llama_check compares it with PyTorch.
cc_binary(
    name = "torchscript",
    srcs = ["torchscript.cpp"],
    copts = ["-O0"],
    deps = [
        "//:compiled",
        "//:torch",
        "@ddp_cli11//:cli11",
    ],
)

filegroup(
    name = "sources",
    srcs = glob([
        "*.cpp",
        "*.sbatch",
    ]) + [
        "//examples/common:sources",
        "//examples/cuda:sources",
        "//examples/gpt:sources",
        "//examples/llama:sources",
        "//examples/policies:sources",
    ],
    visibility = ["//tests:__subpackages__"],
)
