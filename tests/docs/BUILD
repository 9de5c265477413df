load("//tests:defs.bzl", "ddp_test")

ddp_test(
    name = "manual_test",
    data = [
        "//:manual",
        "//examples:sources",
    ],
    tags = ["unsanitized"],
)
