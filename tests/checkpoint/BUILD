load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

package(default_testonly = True)

TESTS = [
    "compatibility_test",
    "crash_test",
    "extras_test",
    "format_test",
    "import_test",
    "manager_test",
    "overwrite_test",
    "refusal_test",
    "settings_test",
    "weights_test",
]

# They are compiled in one unit with the trainer's tests.
filegroup(
    name = "sources",
    srcs = [name + ".cpp" for name in TESTS],
    visibility = ["//tests/trainer:__pkg__"],
)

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
)

[
    cc_test(
        name = name,
        size = "small",
        args = ["--source-file=*/checkpoint/%s.cpp" % name],
        data = glob(["version_*/*"]) + ["//tests/reference:weights.safetensors"],
        deps = ["//tests/trainer:cases"],
    )
    for name in TESTS
]
