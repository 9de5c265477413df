"""The one way in which this project declares a C++ test."""

load("@rules_cc//cc:defs.bzl", "cc_test")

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
