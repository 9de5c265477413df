load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

cc_library(
    name = "finished_step",
    testonly = True,
    hdrs = ["finished_step.hpp"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//:ddp"],
)

cc_library(
    name = "rules",
    testonly = True,
    hdrs = ["rules.hpp"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//:ddp"],
)

cc_library(
    name = "support",
    testonly = True,
    srcs = [
        "checks.cpp",
        "cluster.cpp",
        "doctest.cpp",
        "files.cpp",
        "main.cpp",
        "ranks.cpp",
        "reference.cpp",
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

cc_binary(
    name = "outcomes",
    testonly = True,
    srcs = ["outcomes.cpp"],
    deps = [":support"],
)

sh_test(
    name = "main_test",
    size = "small",
    srcs = ["main_test.sh"],
    args = ["$(rootpath :outcomes)"],
    data = [":outcomes"],
    tags = ["unsanitized"],
)
