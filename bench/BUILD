load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//bazel:flags.bzl", "NATIVE")

# These take long to compile, so they are built only by name, with the plain -O2 of Bazel's optimised
# mode. bench/compare builds the peers.
cc_binary(
    name = "measure",
    srcs = [
        "cores.hpp",
        "measure.cpp",
        "timing.hpp",
    ],
    tags = ["manual"],
    deps = ["//:ddp"],
)

cc_binary(
    name = "memory",
    srcs = ["memory.cpp"],
    copts = ["-Og"],  # It measures no time.
    tags = ["manual"],
    deps = ["//:ddp"],
)

cc_binary(
    name = "across_hosts",
    srcs = [
        "across_hosts.cpp",
        "mlp.hpp",
        "timing.hpp",
    ],
    copts = NATIVE,
    tags = ["manual"],
    deps = ["//:eigen"],
)

cc_binary(
    name = "batch_sweep",
    srcs = ["batch_sweep.cpp"],
    copts = NATIVE,
    tags = ["manual"],
    deps = [
        "//:ddp",
        "//examples/common",
        "//examples/gpt:model",
    ],
)

cc_binary(
    name = "step_times",
    srcs = [
        "mlp.hpp",
        "step_times.cpp",
        "timing.hpp",
    ],
    copts = NATIVE,
    tags = ["manual"],
    deps = ["//:eigen"],
)

cc_binary(
    name = "libtorch_mlp",
    srcs = [
        "cores.hpp",
        "libtorch_mlp.cpp",
        "timing.hpp",
    ],
    tags = ["manual"],
    deps = ["//:torch"],
)
