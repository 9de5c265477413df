load("//tests:defs.bzl", "ddp_test")

# tools/gpu_check builds cuda_test.cu.
ddp_test(
    name = "torch_test",
    srcs = glob(["*.cpp"]) + ["support.hpp"],
    data = ["//tests/reference:conv_net.txt"],
    tags = ["unsanitized"],
    deps = [
        "//:torch",
        "//tests/surface:fields",
    ],
)
