load("@rules_cc//cc:defs.bzl", "cc_binary")

# tools/outputs_check starts it.
cc_binary(
    name = "write_outputs",
    testonly = True,
    srcs = ["write_outputs.cpp"],
    copts = ["-Og"],
    tags = ["manual"],
    deps = [
        "//:compiled",
        "//tests/support:finished_step",
    ],
)
