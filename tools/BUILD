load("@rules_cc//cc:defs.bzl", "cc_binary")

exports_files([
    "elastic_soak",
    "soak",
])

cc_binary(
    name = "plan",
    srcs = glob(["planner/*"]),
    copts = ["-Og"],  # The model is a few formulas.
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//:compiled",
        "//examples/common:command_line",
    ],
)
