load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tests:defs.bzl", "ddp_tests")

ddp_tests(
    srcs = glob(
        ["*_test.cpp"],
        exclude = ["openmp_test.cpp"],
    ),
    tags = {"membership_protocol_test": ["single_threaded"]},
    deps = ["//tests/fuzz:parsers"],
)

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
    deps = ["//:compiled"],
)
