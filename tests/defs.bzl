"""The ways in which this project declares C++ tests."""

load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

def ddp_test(name, srcs = None, copts = [], deps = [], size = "small", **kwargs):
    """A doctest program, made of `<name>.cpp` unless `srcs` says otherwise.

    Args:
      name: The target.
      srcs: The sources.
      copts: Further flags. Tests build with -Og, which compiles faster than any other level.
      deps: What it needs beside the library and the test support.
      size: As for `cc_test`.
      **kwargs: Passed to `cc_test`.
    """
    cc_test(
        name = name,
        srcs = srcs or [name + ".cpp"],
        copts = ["-Og"] + copts,
        size = size,
        deps = deps + ["//:ddp", "//tests/support"],
        **kwargs
    )

def unified_tests(name, srcs, deps = [], visibility = None):
    """A library of doctest cases, compiled as one unit: each file would compile the trainer anew.

    Args:
      name: The target.
      srcs: The files.
      deps: What they need beside the library and the test support.
      visibility: As for `cc_library`.
    """
    native.genrule(
        name = name + "_source",
        testonly = True,
        srcs = srcs,
        outs = [name + "_unit.cpp"],
        cmd = "$(location //tools:unify) $(SRCS) > $@",
        tools = ["//tools:unify"],
    )
    cc_library(
        name = name,
        testonly = True,
        srcs = [name + "_unit.cpp"],
        copts = ["-Og"],
        linkstatic = True,
        textual_hdrs = srcs,
        visibility = visibility,
        deps = deps + ["//:ddp", "//tests/support"],
        alwayslink = True,
    )
