load("//tests:defs.bzl", "ddp_test")
load(":defs.bzl", "compiler_test")

compiler_test(
    name = "errors_test",
    data = ["mistakes.cpp"],
)

compiler_test(name = "core_check_test")

compiler_test(name = "old_libtorch_test")

VENDORS = [
    "vendors.sh",
    "@ddp_cuda//:header_files",
    "@ddp_mpi//:headers",
]

compiler_test(
    name = "headers_alone_test",
    data = VENDORS,
    tags = ["manual"],
    visibility = ["//tests:__pkg__"],
)

compiler_test(
    name = "no_posix_test",
    data = VENDORS,
)

[
    sh_test(
        name = name,
        size = "small",
        srcs = [name + ".sh"],
        data = ["//:headers"],
        tags = ["unsanitized"],
    )
    for name in [
        "implementations_test",
        "layers_test",
    ]
]

# This is the one test that compiles the whole library in header-only mode.
ddp_test(
    name = "link_test",
    srcs = [
        "link_other.cpp",
        "link_other.hpp",
        "link_test.cpp",
    ],
    copts = ["-O0"],  # Nothing is inlined away.
    header_only = True,
    tags = ["unsanitized"],
    deps = ["//:eigen"],
)
