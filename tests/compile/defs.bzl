"""Tests that run the C++ compiler themselves."""

def compiler_test(name, data = [], tags = [], **kwargs):
    """Runs `<name>.sh` with the build's compiler, and the path of Eigen/Core, as its arguments."""
    native.sh_test(
        name = name,
        size = "medium",
        srcs = [name + ".sh"],
        args = ["$(CC)", "$(rootpath @ddp_eigen//:include/Eigen/Core)"],
        data = data + ["//:headers", "@ddp_eigen//:files", "@ddp_eigen//:include/Eigen/Core"],
        tags = tags + ["unsanitized"],
        toolchains = ["@bazel_tools//tools/cpp:current_cc_toolchain"],
        **kwargs
    )
