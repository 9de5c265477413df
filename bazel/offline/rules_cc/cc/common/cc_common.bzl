"""Offline stand-in, at the path the real rules_cc uses."""

load(":native.bzl", "native_cc_common")

cc_common = native_cc_common
