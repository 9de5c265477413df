load("//tests:defs.bzl", "ddp_test")

ddp_test(name = "bucket_test")

ddp_test(name = "communicator_test")

ddp_test(
    name = "optimizer_test",
    data = ["//tests/reference:optimizers.txt"],
)

ddp_test(name = "schedule_test")

exports_files(["optimizer_test.cpp"])
