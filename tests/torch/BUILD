load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tests:defs.bzl", "ddp_test")
load("//tests:precompiled_header.bzl", "precompiled_copts", "precompiled_header")

package(default_testonly = True)

COPTS = [
    "-O0",  # The work is libtorch's, and this compiles fastest.
    "-UNDEBUG",  # Some of libtorch's classes then differ from those in its libraries.
]

cc_library(
    name = "support",
    hdrs = glob(["*.hpp"]),
    deps = [
        "//:torch",
        "//tests/support",
    ],
)

precompiled_header(
    name = "precompiled",
    copts = COPTS,
    headers = ["tests/torch/support.hpp"],
    deps = [":support"],
)

# tools/gpu_check builds cuda_test.cu.
ddp_test(
    name = "torch_test",
    srcs = glob(["*.cpp"]),
    copts = COPTS + precompiled_copts(":precompiled"),
    data = [
        "//tests/reference:conv_net.txt",
        "//tests/reference:libtorch.txt",
    ],
    tags = ["unsanitized"],
    deps = [
        ":precompiled",
        "//examples/policies",
        "//tests/surface:fields",
    ],
)
