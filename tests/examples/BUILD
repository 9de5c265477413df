load("//bazel:flags.bzl", "NATIVE")
load("//tests:defs.bzl", "ddp_test")

ddp_test(
    name = "gpt_model_test",
    size = "medium",
    copts = NATIVE,
    data = ["//tests/reference:gpt.txt"],
    tags = ["single_threaded"],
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
