load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_test")

# Each example checks its own result, so each is a test. `bazel run` runs one and shows its output.
[
    cc_test(
        name = name,
        size = "small",
        srcs = [name + ".cpp"],
        copts = ["-Og"],  # They are tiny, and compile three times as fast so.
        tags = ["unsanitized"],
        deps = deps,
    )
    for name, deps in {
        "collectives": ["//:ddp"],
        "linear": ["//:eigen"],
        "model_forms": ["//:ddp"],
        "observers": ["//:ddp"],
        "own_policies": ["//:ddp"],
        "plain_vectors": ["//:ddp"],
        "resume": ["//:ddp"],
        "sharded": ["//:ddp"],
        "tokens": ["//:ddp"],
    }.items()
]

# tests/mpi starts it.
cc_binary(
    name = "mpi",
    srcs = ["mpi.cpp"],
    copts = ["-Og"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//:mpi"],
)

filegroup(
    name = "sources",
    srcs = glob([
        "*.cpp",
        "*.sbatch",
    ]) + [
        "//examples/cuda:sources",
        "//examples/gpt:sources",
    ],
    visibility = ["//tests:__subpackages__"],
)
