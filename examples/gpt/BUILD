load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//bazel:flags.bzl", "NATIVE")

package(default_visibility = [
    "//bench:__pkg__",
    "//tests:__subpackages__",
])

cc_library(
    name = "flags",
    srcs = [
        "flags.cpp",
        "pretrained.cpp",
    ],
    hdrs = [
        "flags.hpp",
        "pretrained.hpp",
        "sizes.hpp",
    ],
    copts = ["-Og"],  # It takes no time to speak of.
    linkstatic = True,
    deps = [
        "//:compiled",
        "//examples/common:training_flags",
    ],
)

# Eigen's types depend on the instruction set, so every file that sees the model needs NATIVE too.
cc_library(
    name = "model",
    srcs = [
        "layers.cpp",
        "model.cpp",
        "weights.cpp",
    ],
    hdrs = [
        "dimension.hpp",
        "layers.hpp",
        "matrix.hpp",
        "model.hpp",
        "sizes.hpp",
        "weights.hpp",
    ],
    copts = NATIVE,
    linkstatic = True,
    deps = [
        "//:compiled",
        "//:eigen",
        "//examples/common",
    ],
)

cc_binary(
    name = "train",
    srcs = [
        "evaluate.cpp",
        "evaluate.hpp",
        "train.cpp",
    ],
    copts = NATIVE,
    data = ["//examples/common:project_text"],
    deps = [
        ":flags",
        ":model",
        "//:compiled",
        "//:eigen",
        "//examples/common:training",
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
