load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load("//tests:defs.bzl", "unified_tests")

unified_tests(
    name = "cases",
    srcs = glob(["*.cpp"]),
    deps = [
        ":support",
        "//tests/surface:fields",
    ],
)

cc_library(
    name = "support",
    testonly = True,
    hdrs = ["support.hpp"],
    deps = [
        "//:torch",
        "//tests/support",
    ],
)

cc_test(
    name = "torch_test",
    size = "small",
    data = ["//tests/reference:conv_net.txt"],
    tags = ["unsanitized"],
    deps = [":cases"],
)
