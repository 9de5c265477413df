load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tests:defs.bzl", "ddp_test", "unified_tests")

# These know their device only through tests/support/platform.hpp.
ON_ANY_DEVICE = [
    "gradient_check_test",
    "misuse_test",
    "observer_test",
    "optimizer_test",
    "overlap_test",
    "own_optimizer_test",
    "precision_test",
    "reproducible_test",
    "resume_test",
    "sharding_test",
    "stages_test",
    "step_test",
    "tuning_test",
    "unused_test",
    "value_check_test",
]

ON_THE_HOST = ON_ANY_DEVICE + [
    "allocation_test",
    "conformance_test",
    "elastic_test",
    "lifetime_test",
    "noise_test",
    "output_test",
    "own_policy_test",
    "random_program_test",
    "regrouping_test",
    "replica_test",
    "sampler_check_test",
    "straggler_test",
    "traffic_test",
]

config_setting(
    name = "sanitized",
    define_values = {"sanitized": "true"},
    visibility = ["//tests:__subpackages__"],
)

config_setting(
    name = "threads_only",
    define_values = {
        "sanitized": "true",
        "threads_only": "true",
    },
)

# The unsanitized ones replace the allocator, or build many trainers to run what the others run too.
TAGS = {
    "allocation_test": ["unsanitized"],
    "conformance_test": ["unsanitized"],
    "gradient_check_test": ["single_threaded"],
    "noise_test": ["unsanitized"],
    "optimizer_test": ["single_threaded"],
    "own_optimizer_test": ["single_threaded"],
    "own_policy_test": ["unsanitized"],
    "precision_test": ["single_threaded"],
    "random_program_test": ["unsanitized"],
    "reproducible_test": ["single_threaded"],
    "resume_test": ["single_threaded"],
    "stages_test": ["unsanitized"],
    "unused_test": ["single_threaded"],
    "value_check_test": ["single_threaded"],
}

filegroup(
    name = "on_the_host",
    srcs = select({
        ":sanitized": [
            name + ".cpp"
            for name in ON_THE_HOST
            if TAGS.get(name) != ["unsanitized"]
        ] + ["//tests/model:eigen_test.cpp"],
        ":threads_only": [name + ".cpp" for name in ON_THE_HOST if name not in TAGS],
        "//conditions:default": [name + ".cpp" for name in ON_THE_HOST] + [
            "//tests/compile:link_test.cpp",
            "//tests/model:eigen_test.cpp",
        ],
    }),
)

filegroup(
    name = "on_any_device",
    srcs = select({
        # Interpreting kernels under a sanitizer is slow. These have the failures and the threads.
        ":sanitized": ["misuse_test.cpp"],
        ":threads_only": [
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
    srcs = [
        ":on_the_host",
        "//tests/checkpoint:sources",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//:eigen",
        "//examples/policies",
        "//tests/checkpoint:support",
        "//tests/fuzz:parsers",
    ] + select({
        ":sanitized": [],
        "//conditions:default": ["//tests/compile:link_other"],
    }),
)

[
    cc_test(
        name = name,
        size = "small",
        args = ["--source-file=*/%s.cpp" % name],
        data = ["//tests/reference:optimizers.txt"],
        tags = TAGS.get(name, []),
        deps = [":cases"],
    )
    for name in ON_THE_HOST
]

# It needs 18 GB of memory.
ddp_test(
    name = "huge_test",
    size = "large",
    tags = ["manual"],
)
