load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load("//bazel:flags.bzl", "NATIVE")
load("//examples:defs.bzl", "SMALL_EXAMPLES")
load("//tests:defs.bzl", "ddp_test")

SOURCES = ["//examples:%s.cpp" % name for name in SMALL_EXAMPLES]

# The small examples as one program, which runs the one whose number it is given.
genrule(
    name = "examples_source",
    srcs = SOURCES,
    outs = ["examples_unit.cpp"],
    cmd = "$(location //tools:unify) --programs $(SRCS) > $@",
    tools = ["//tools:unify"],
)

cc_library(
    name = "examples",
    srcs = ["examples_unit.cpp"],
    copts = ["-Og"],
    linkstatic = True,
    textual_hdrs = SOURCES,
    deps = [
        "//:eigen",
        "//examples/policies",
    ],
)

[
    cc_test(
        name = name + "_example",
        size = "small",
        args = [str(number + 1)],
        tags = ["unsanitized"],
        deps = [":examples"],
    )
    for number, name in enumerate(SMALL_EXAMPLES)
]

ddp_test(
    name = "gpt_model_test",
    size = "medium",
    copts = NATIVE,
    data = ["//tests/reference:gpt.txt"],
    tags = ["unsanitized"],
    deps = ["//examples/gpt:model"],
)

ddp_test(
    name = "gpt_text_test",
    tags = ["single_threaded"],
    deps = ["//examples/common"],
)

sh_test(
    name = "gpt_train_test",
    size = "medium",
    srcs = ["gpt_train_test.sh"],
    args = ["$(rootpath //examples/gpt:train)"],
    data = ["//examples/gpt:train"],
    tags = ["unsanitized"],
)

sh_test(
    name = "soak_test",
    size = "medium",
    srcs = ["//tools:soak"],
    args = [
        "25",
        "$(rootpath //examples/gpt:train)",
    ],
    data = ["//examples/gpt:train"],
    tags = ["unsanitized"],
)

sh_test(
    name = "elastic_soak_test",
    size = "medium",
    srcs = ["//tools:elastic_soak"],
    args = [
        "24",
        "$(rootpath //examples/gpt:train)",
    ],
    data = ["//examples/gpt:train"],
    tags = ["unsanitized"],
)
