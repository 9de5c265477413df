load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tests:defs.bzl", "ddp_test", "unified_tests")

# These know their device only through tests/support/platform.hpp.
ON_ANY_DEVICE = [
    "misuse_test",
    "observer_test",
    "optimizer_test",
    "overlap_test",
    "precision_test",
    "reproducible_test",
    "resume_test",
    "sharding_test",
    "stages_test",
    "step_test",
]

ON_THE_HOST = ON_ANY_DEVICE + [
    "elastic_test",
    "replica_test",
    "straggler_test",
    "traffic_test",
]

config_setting(
    name = "sanitized",
    define_values = {"sanitized": "true"},
)

filegroup(
    name = "on_any_device",
    srcs = select({
        # Interpreting kernels under a sanitizer is slow. These have the threads and the failures.
        ":sanitized": [
            "misuse_test.cpp",
            "overlap_test.cpp",
            "sharding_test.cpp",
        ],
        "//conditions:default": [name + ".cpp" for name in ON_ANY_DEVICE],
    }),
    visibility = ["//tests/cuda:__pkg__"],
)

unified_tests(
    name = "cases",
    srcs = [name + ".cpp" for name in ON_THE_HOST] + [
        "//tests/checkpoint:sources",
        "//tests/model:eigen_test.cpp",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//:eigen",
        "//tests/checkpoint:support",
        "//tests/fuzz:parsers",
    ],
)

[
    cc_test(
        name = name,
        size = "small",
        args = ["--source-file=*/%s.cpp" % name],
        data = ["//tests/reference:optimizers.txt"],
        deps = [":cases"],
    )
    for name in ON_THE_HOST
]

ddp_test(
    name = "allocation_test",
    tags = ["unsanitized"],
)

# It needs 18 GB of memory.
ddp_test(
    name = "huge_test",
    size = "large",
    tags = ["manual"],
)
