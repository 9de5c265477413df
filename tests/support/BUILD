load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//tests:precompiled_header.bzl", "precompiled_header")

cc_library(
    name = "finished_step",
    testonly = True,
    hdrs = ["finished_step.hpp"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//:ddp"],
)

cc_library(
    name = "membership_simulation",
    hdrs = ["membership_simulation.hpp"],
    visibility = ["//bench:__pkg__"],
    deps = ["//:ddp"],
)

cc_library(
    name = "rules",
    testonly = True,
    hdrs = ["rules.hpp"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//:ddp"],
)

# This part compiles nothing of ddp, so header-only programs can link it too.
cc_library(
    name = "main",
    testonly = True,
    srcs = [
        "doctest.cpp",
        "main.cpp",
    ],
    hdrs = glob(["*.hpp"]),
    copts = ["-Og"],
    linkstatic = True,
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//:ddp",
        "@ddp_doctest//:doctest",
    ],
)

cc_library(
    name = "support",
    testonly = True,
    srcs = [
        "checks.cpp",
        "cluster.cpp",
        "files.cpp",
        "ranks.cpp",
        "reference.cpp",
    ],
    copts = ["-Og"],
    linkstatic = True,
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":main",
        "//:compiled",
    ],
)

precompiled_header(
    name = "precompiled",
    testonly = True,
    copts = ["-Og"],
    headers = [
        "ddp/ddp.hpp",
        "tests/support/checks.hpp",
        "tests/support/files.hpp",
    ],
    libraries = [
        "algorithm",
        "chrono",
        "iostream",
        "map",
        "random",
        "sstream",
        "thread",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [":support"],
)

cc_binary(
    name = "outcomes",
    testonly = True,
    srcs = ["outcomes.cpp"],
    copts = ["-Og"],
    deps = [":main"],
)

sh_test(
    name = "main_test",
    size = "small",
    srcs = ["main_test.sh"],
    args = ["$(rootpath :outcomes)"],
    data = [":outcomes"],
    tags = ["unsanitized"],
)
