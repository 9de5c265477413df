load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tests:defs.bzl", "ddp_tests")

package(default_testonly = True)

cc_library(
    name = "support",
    srcs = ["disk.cpp"],
    hdrs = [
        "disk.hpp",
        "small_run.hpp",
    ],
    copts = ["-Og"],
    linkopts = ["-Wl,--wrap=" + call for call in [
        "fsync",
        "ftruncate",
        "mkdir",
        "pread",
        "pwrite",
        "rename",
        "rmdir",
        "unlink",
    ]],
    linkstatic = True,
    visibility = ["//tests/trainer:__pkg__"],
    deps = ["//tests/support"],
    # The core calls the wrappers, and comes later on the linker's command line.
    alwayslink = True,
)

ddp_tests(
    srcs = glob(["*_test.cpp"]),
    data = glob(["version_*/*"]) + ["//tests/reference:weights.safetensors"],
    deps = [
        ":support",
        "//tests/fuzz:parsers",
    ],
)
