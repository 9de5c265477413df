load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

# The core and every host policy. It needs only the standard library and Linux.
cc_library(
    name = "ddp",
    hdrs = glob(
        ["include/ddp/**/*.hpp"],
        exclude = ["include/ddp/eigen.hpp"],
    ),
    linkopts = ["-pthread"],
    # Not `includes`, which would make these system headers and hide their warnings.
    strip_include_prefix = "include",
)

cc_library(
    name = "eigen",
    hdrs = ["include/ddp/eigen.hpp"],
    strip_include_prefix = "include",
    deps = [
        ":ddp",
        "@ddp_eigen//:eigen",
    ],
)

filegroup(
    name = "headers",
    srcs = glob(["include/ddp/**/*.hpp"]),
    visibility = ["//:__subpackages__"],
)

filegroup(
    name = "manual",
    srcs = ["README.md"] + glob(["docs/**/*.md"]),
    visibility = ["//:__subpackages__"],
)
