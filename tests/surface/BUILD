load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load("//tests:defs.bzl", "unified_tests")

cc_library(
    name = "fields",
    testonly = True,
    hdrs = ["fields.hpp"],
    visibility = ["//tests:__subpackages__"],
    deps = ["@ddp_doctest//:doctest"],
)

unified_tests(
    name = "cases",
    srcs = glob(["*_test.cpp"]),
    deps = [":fields"],
)

cc_test(
    name = "surface_test",
    size = "small",
    tags = ["unsanitized"],
    deps = [":cases"],
)
