load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//bazel:flags.bzl", "NATIVE")

cc_library(
    name = "harness",
    hdrs = glob(["*.hpp"]),
)

# No test runs these, so they are built only by name, with the plain -O2 of Bazel's optimised mode.
# NATIVE is for those that time a model's own matrix products. bench/compare builds the peers.
[
    cc_binary(
        name = name,
        srcs = [name + ".cpp"],
        copts = copts,
        tags = ["manual"],
        deps = [
            ":harness",
            "//:compiled",
        ] + deps,
    )
    for name, copts, deps in [
        (
            "libtorch_across_hosts",
            [],
            ["//:torch"],
        ),
        (
            "all_reduce",
            [],
            [],
        ),
        (
            "batch_sweep",
            NATIVE,
            [
                "//examples/common",
                "//examples/common:command_line",
                "//examples/gpt:model",
            ],
        ),
        (
            "checks",
            NATIVE,
            ["//examples/gpt:model"],
        ),
        (
            "convergence",
            NATIVE,
            [
                "//examples/common:training",
                "//examples/gpt:model",
            ],
        ),
        (
            "growth",
            [],
            [],
        ),
        (
            "libtorch_mlp",
            [],
            ["//:torch"],
        ),
        (
            "membership",
            [],
            ["//tests/support:membership_simulation"],
        ),
        (
            "memory",
            [],
            ["//:eigen"],
        ),
        (
            "mlp_step",
            NATIVE,
            ["//:eigen"],
        ),
        (
            "optimizers",
            NATIVE,
            ["//:eigen"],
        ),
        (
            "pipeline",
            [],
            ["//examples/common:training"],
        ),
        (
            "pipeline_growth",
            [],
            [],
        ),
        (
            "pipeline_links",
            [],
            [],
        ),
        (
            "recovery",
            [],
            [],
        ),
        (
            "save",
            [],
            [],
        ),
        (
            "send",
            [],
            [],
        ),
        (
            "step",
            [],
            [],
        ),
        (
            "step_times",
            NATIVE,
            ["//:eigen"],
        ),
    ]
]
