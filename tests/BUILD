# These take a minute or two each, with their builds, so CI runs them and `//...` does not.
test_suite(
    name = "exhaustive",
    tags = ["manual"],
    tests = [
        "//tests/compile:headers_alone_test",
        "//tests/cuda:fast_math_test",
        "//tests/cuda:kernel_shape_test",
        "//tests/cuda:schedules_test",
    ],
)

config_setting(
    name = "gcc",
    flag_values = {"@bazel_tools//tools/cpp:compiler": "gcc"},
    visibility = ["//tests:__subpackages__"],
)
