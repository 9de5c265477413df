load("//tests:defs.bzl", "ddp_test")

ddp_test(
    name = "manual_test",
    data = [
        "//:manual",
        "//examples:sources",
    ],
    header_only = True,
    tags = ["unsanitized"],
)
