load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//bazel:flags.bzl", "NATIVE")

package(default_visibility = ["//tests:__subpackages__"])

cc_library(
    name = "text",
    srcs = [
        "corpus.cpp",
        "printable.cpp",
    ],
    hdrs = [
        "batch.hpp",
        "corpus.hpp",
        "printable.hpp",
    ],
    linkstatic = True,
)

cc_library(
    name = "command_line",
    srcs = [
        "flags.cpp",
        "progress.cpp",
    ],
    hdrs = [
        "flags.hpp",
        "progress.hpp",
        "sizes.hpp",
    ],
    linkstatic = True,
    deps = [
        ":text",
        "//:ddp",
    ],
)

# Eigen's types depend on the instruction set, so every file that sees the model needs NATIVE too.
cc_library(
    name = "model",
    srcs = [
        "generate.cpp",
        "layers.cpp",
        "model.cpp",
    ],
    hdrs = [
        "generate.hpp",
        "layers.hpp",
        "matrix.hpp",
        "model.hpp",
        "recipe.hpp",
        "sizes.hpp",
    ],
    copts = NATIVE,
    linkstatic = True,
    deps = [
        ":text",
        "//:ddp",
        "@ddp_eigen//:eigen",
    ],
)

genrule(
    name = "project_text",
    srcs = [
        "//:manual",
        "//:headers",
    ],
    outs = ["project_text.txt"],
    cmd = "cat $(SRCS) > $@",
)

cc_binary(
    name = "train",
    srcs = ["train.cpp"],
    copts = NATIVE,
    data = [":project_text"],
    deps = [
        ":command_line",
        ":model",
        ":text",
        "//:ddp",
    ],
)

filegroup(
    name = "sources",
    srcs = glob([
        "*.cpp",
        "*.hpp",
    ]),
    visibility = ["//examples:__pkg__"],
)
