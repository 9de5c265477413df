load("//tests:defs.bzl", "ddp_test", "ddp_tests")

# These know their device only through tests/support/platform.hpp.
ON_ANY_DEVICE = [
    "average_test",
    "gradient_check_test",
    "groups_test",
    "mesh_test",
    "misuse_test",
    "muon_test",
    "observer_test",
    "optimizer_test",
    "overlap_test",
    "own_optimizer_test",
    "pipeline_test",
    "precision_test",
    "reduce_test",
    "reproducible_test",
    "resume_test",
    "sharding_test",
    "stages_test",
    "step_test",
    "storage_test",
    "tuning_test",
    "unused_test",
    "value_check_test",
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

# The unsanitized ones replace the allocator, limit the address space, or build many trainers to run
# what the others run too.
TAGS = {
    "allocation_test": ["unsanitized"],
    "conformance_test": ["unsanitized"],
    "elastic_shards_test": ["unsanitized"],
    "fork_test": ["unsanitized"],
    "gradient_check_test": ["single_threaded"],
    "mesh_test": ["unsanitized"],
    "muon_test": ["single_threaded"],
    "noise_test": ["unsanitized"],
    "optimizer_test": ["single_threaded"],
    "own_optimizer_test": ["single_threaded"],
    "own_policy_test": ["unsanitized"],
    "pipeline_test": ["unsanitized"],
    "precision_test": ["single_threaded"],
    "random_program_test": ["unsanitized"],
    "reproducible_test": ["single_threaded"],
    "resume_test": ["single_threaded"],
    "stages_test": ["unsanitized"],
    "unused_test": ["single_threaded"],
    "value_check_test": ["single_threaded"],
    "whole_tensor_test": ["single_threaded"],
}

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

ddp_tests(
    srcs = glob(
        ["*_test.cpp"],
        exclude = ["huge_test.cpp"],
    ),
    data = ["//tests/reference:optimizers.txt"],
    tags = TAGS,
    deps = [
        "//:eigen",
        "//examples/policies",
        "//tests/checkpoint:support",
    ],
)

# It needs 18 GB of memory.
ddp_test(
    name = "huge_test",
    size = "large",
    tags = ["manual"],
)
