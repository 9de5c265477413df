load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tests:defs.bzl", "unified_tests")

TESTS = [
    "cluster_test",
    "deadlock_test",
    "launch_test",
    "membership_protocol_test",
    "peer_connections_test",
    "process_test",
    "split_test",
    "wire_test",
    "world_test",
]

unified_tests(
    name = "cases",
    srcs = [name + ".cpp" for name in TESTS] + ["//tests/policy:communicator_test.cpp"],
    visibility = ["//tests/policy:__pkg__"],
    deps = ["//tests/fuzz:parsers"],
)

[
    cc_test(
        name = name,
        size = "small",
        args = ["--source-file=*/%s.cpp" % name],
        deps = [":cases"],
    )
    for name in TESTS
]

cc_test(
    name = "openmp_test",
    size = "small",
    srcs = ["openmp_test.cpp"],
    copts = [
        "-O0",
        "-fopenmp",
    ],
    linkopts = ["-fopenmp"],
    tags = ["unsanitized"],
    deps = ["//:ddp"],
)
