load("//tests:defs.bzl", "ddp_test")

ddp_test(
    name = "mesh_plan_test",
    tags = ["unsanitized"],
)

ddp_test(
    name = "planner_test",
    tags = ["unsanitized"],
)

sh_test(
    name = "plan_test",
    size = "small",
    srcs = ["plan_test.sh"],
    args = ["$(rootpath //tools:plan)"],
    data = ["//tools:plan"],
    tags = ["unsanitized"],
)
