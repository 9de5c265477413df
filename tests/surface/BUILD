load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tests:defs.bzl", "ddp_test")

cc_library(
    name = "fields",
    testonly = True,
    hdrs = ["fields.hpp"],
    visibility = ["//tests:__subpackages__"],
    deps = ["@ddp_doctest//:doctest"],
)

ddp_test(
    name = "surface_test",
    srcs = glob(["*_test.cpp"]),
    tags = ["unsanitized"],
    deps = [
        ":fields",
        "//:eigen",
    ],
)
