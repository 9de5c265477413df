load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//examples:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "policies",
    hdrs = [":sources"],
    deps = ["//:ddp"],
)

filegroup(
    name = "sources",
    srcs = glob(["*.hpp"]),
)
