load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//bazel:cuda.bzl", "cuda_library")

package(default_visibility = ["//tests:__subpackages__"])

cc_library(
    name = "headers",
    hdrs = glob(["*.hpp"]),
    deps = [
        "//:nccl_headers",
        "//examples/common",
    ],
)

cuda_library(
    name = "kernels",
    src = "kernels.cu",
    deps = [":headers"],
)

cc_library(
    name = "model",
    srcs = ["model.cpp"],
    linkstatic = True,
    deps = [":kernels"],
)

cc_library(
    name = "flags",
    srcs = ["flags.cpp"],
    copts = ["-O0"],
    linkstatic = True,
    deps = [
        ":headers",
        "//examples/common:command_line",
    ],
)

# The whole program but for CUDA's libraries, which the tests replace.
cc_library(
    name = "program",
    srcs = ["train.cpp"],
    copts = ["-Og"],  # The host only launches kernels.
    linkstatic = True,
    deps = [
        ":flags",
        ":model",
        "//:compiled_cuda",
    ],
)

cc_binary(
    name = "train",
    data = ["//examples/common:project_text"],
    deps = [
        ":program",
        "//:compiled_nccl",
    ],
)

filegroup(
    name = "sources",
    srcs = glob([
        "*.cpp",
        "*.cu",
        "*.hpp",
    ]),
    visibility = ["//examples:__pkg__"],
)
