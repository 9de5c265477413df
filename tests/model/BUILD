load("//tests:defs.bzl", "ddp_test")

ddp_test(name = "visitor_test")

ddp_test(
    name = "eigen_test",
    deps = ["//:eigen"],
)
