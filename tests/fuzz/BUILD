load("@rules_cc//cc:defs.bzl", "cc_library")

# tools/fuzz links these checks with libFuzzer, and a seeded test runs them too.
cc_library(
    name = "parsers",
    testonly = True,
    srcs = ["parsers.cpp"],
    hdrs = ["parsers.hpp"],
    copts = ["-Og"],
    linkstatic = True,
    visibility = ["//tests:__subpackages__"],
    deps = ["//:compiled"],
)
