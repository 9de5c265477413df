load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tests:defs.bzl", "unified_tests")

TESTS = [
    "loader_test",
    "sampler_test",
    "token_dataset_test",
]

unified_tests(
    name = "cases",
    srcs = [name + ".cpp" for name in TESTS],
)

[
    cc_test(
        name = name,
        size = "small",
        args = ["--source-file=*/%s.cpp" % name],
        data = ["//tests/reference:tokens"],
        deps = [":cases"],
    )
    for name in TESTS
]
