load("//tests:defs.bzl", "ddp_test")

ddp_test(name = "step_test")

ddp_test(name = "misuse_test")

ddp_test(name = "overlap_test")

ddp_test(name = "replica_test")

ddp_test(name = "precision_test")

ddp_test(name = "sharding_test")

ddp_test(name = "stages_test")

ddp_test(name = "traffic_test")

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

# These know their device only through tests/support/platform.hpp.
filegroup(
    name = "on_any_device",
    srcs = [
        "misuse_test.cpp",
        "overlap_test.cpp",
        "precision_test.cpp",
        "sharding_test.cpp",
        "stages_test.cpp",
        "step_test.cpp",
    ],
    visibility = ["//tests/cuda:__pkg__"],
)
