load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//bench:__pkg__",
    "//examples:__subpackages__",
    "//tests:__subpackages__",
    "//tools:__pkg__",
])

# What the language models train on.
cc_library(
    name = "common",
    srcs = [
        "corpus.cpp",
        "token_files.cpp",
    ],
    hdrs = [
        "batch.hpp",
        "corpus.hpp",
        "dataset.hpp",
        "recipe.hpp",
        "stages.hpp",
        "token_files.hpp",
    ],
    linkstatic = True,
    deps = [
        ":program",
        "//:compiled",
    ],
)

cc_library(
    name = "program",
    srcs = [
        "printable.cpp",
        "program.cpp",
    ],
    hdrs = [
        "printable.hpp",
        "program.hpp",
    ],
    linkstatic = True,
)

cc_library(
    name = "command_line",
    srcs = ["command_line.cpp"],
    hdrs = ["command_line.hpp"],
    copts = ["-O0"],  # It takes no time to speak of, and this compiles fastest.
    linkstatic = True,
    deps = [
        ":program",
        "@ddp_cli11//:cli11",
    ],
)

cc_library(
    name = "training_flags",
    srcs = ["training_flags.cpp"],
    hdrs = ["training_flags.hpp"],
    copts = ["-O0"],
    linkstatic = True,
    deps = [
        ":command_line",
        "//:compiled",
    ],
)

cc_library(
    name = "training",
    srcs = [
        "monitors.cpp",
        "training.cpp",
    ],
    hdrs = [
        "monitors.hpp",
        "optimizers.hpp",
        "training.hpp",
    ],
    linkstatic = True,
    deps = [
        ":common",
        ":training_flags",
        "//examples/policies",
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

filegroup(
    name = "sources",
    srcs = glob([
        "*.cpp",
        "*.hpp",
    ]),
)
