load("//tests:defs.bzl", "ddp_test")
load(":defs.bzl", "compiler_test")

compiler_test(
    name = "errors_test",
    data = ["mistakes.cpp"],
)

compiler_test(
    name = "headers_alone_test",
    data = [
        "@ddp_cuda//:header_files",
        "@ddp_mpi//:headers",
    ],
)

ddp_test(
    name = "link_test",
    srcs = [
        "link_other.cpp",
        "link_other.hpp",
        "link_test.cpp",
    ],
    copts = ["-O0"],  # Nothing is inlined away.
    tags = ["unsanitized"],
    deps = ["//:eigen"],
)
