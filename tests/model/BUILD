load("//tests:defs.bzl", "ddp_test")

ddp_test(
    name = "visitor_test",
    tags = ["single_threaded"],
)

ddp_test(
    name = "eigen_test",
    tags = ["single_threaded"],
    deps = ["//:eigen"],
)
