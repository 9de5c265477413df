load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tests:defs.bzl", "ddp_test")

ddp_test(name = "bucket_test")

# It is compiled with the world's tests.
exports_files(["communicator_test.cpp"])

cc_test(
    name = "communicator_test",
    size = "small",
    args = ["--source-file=*/communicator_test.cpp"],
    deps = ["//tests/world:cases"],
)

ddp_test(name = "schedule_test")
