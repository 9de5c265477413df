load("@rules_cc//cc:defs.bzl", "cc_binary")

# Built with the plain -O2 of Bazel's optimised mode. bench/compare builds the peers.
cc_binary(
    name = "measure",
    srcs = [
        "measure.cpp",
        "timing.hpp",
    ],
    deps = ["//:ddp"],
)

cc_binary(
    name = "memory",
    srcs = ["memory.cpp"],
    copts = ["-Og"],  # It measures no time.
    deps = ["//:ddp"],
)
