load("//tests:defs.bzl", "ddp_test")

# tools/gpu_check builds cuda_test.cu.
ddp_test(
    name = "torch_test",
    srcs = glob([
        "*.cpp",
        "*.hpp",
    ]),
    copts = [
        "-O0",  # The work is libtorch's, and this compiles fastest.
        "-UNDEBUG",  # Some of libtorch's classes then differ from those in its libraries.
    ],
    data = [
        "//tests/reference:conv_net.txt",
        "//tests/reference:libtorch.txt",
    ],
    tags = ["unsanitized"],
    deps = [
        "//:torch",
        "//examples/policies",
        "//tests/surface:fields",
    ],
)
