load("//tests:defs.bzl", "ddp_test")

ddp_test(
    name = "half_test",
    tags = ["single_threaded"],
)

# One source under the flags that users build with. Each must give the same bits. It is header-only,
# so that the flags reach the kernels.
[
    ddp_test(
        name = "simd_%s_test" % name,
        srcs = ["simd_test.cpp"],
        copts = flags,
        header_only = True,
        linkopts = flags,
        tags = ["single_threaded"] if name == "plain" else ["unsanitized"],
    )
    for name, flags in {
        "debug": ["-O0"],
        "plain": ["-O2"],
        "reckless": [
            "-Ofast",
            "-march=native",
        ],
    }.items()
]
