load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tests:defs.bzl", "ddp_test")

ddp_test(
    name = "visitor_test",
    tags = ["single_threaded"],
)

# It builds trainers, so it is compiled with the trainer's tests.
exports_files(["eigen_test.cpp"])

cc_test(
    name = "eigen_test",
    size = "small",
    args = ["--source-file=*/eigen_test.cpp"],
    tags = ["single_threaded"],
    deps = ["//tests/trainer:cases"],
)
