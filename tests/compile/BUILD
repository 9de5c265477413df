load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load(":defs.bzl", "compiler_test")

compiler_test(
    name = "errors_test",
    data = ["mistakes.cpp"],
)

compiler_test(name = "old_libtorch_test")

compiler_test(
    name = "headers_alone_test",
    data = [
        "@ddp_cuda//:header_files",
        "@ddp_mpi//:headers",
    ],
)

sh_test(
    name = "layers_test",
    size = "small",
    srcs = ["layers_test.sh"],
    data = ["//:headers"],
    tags = ["unsanitized"],
)

exports_files(["link_test.cpp"])

cc_library(
    name = "link_other",
    testonly = True,
    srcs = ["link_other.cpp"],
    hdrs = ["link_other.hpp"],
    copts = ["-O0"],  # Nothing is inlined away.
    linkstatic = True,
    visibility = ["//tests/trainer:__pkg__"],
    deps = ["//:eigen"],
)

cc_test(
    name = "link_test",
    size = "small",
    args = ["--source-file=*/link_test.cpp"],
    tags = ["unsanitized"],
    deps = ["//tests/trainer:cases"],
)
