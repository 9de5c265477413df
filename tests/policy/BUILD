load("//tests:defs.bzl", "ddp_tests")

ddp_tests(
    srcs = glob(["*_test.cpp"]),
    deps = ["//examples/policies"],
)
