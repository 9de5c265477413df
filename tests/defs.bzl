"""The ways in which this project declares C++ tests."""

load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load(":precompiled_header.bzl", "precompiled_copts")

_PRECOMPILED = "//tests/support:precompiled"

def ddp_test(name, srcs = None, copts = [], deps = [], size = "small", header_only = False, **kwargs):
    """A doctest program, made of `<name>.cpp` unless `srcs` says otherwise.

    Args:
      name: The target.
      srcs: The sources.
      copts: Further flags. Tests build with -Og, which compiles faster than any other level.
      deps: What it needs beside the library and the test support.
      size: As for `cc_test`.
      header_only: Whether it does without the compiled core, and so without the support that
        starts ranks or checks results out of line.
      **kwargs: Passed to `cc_test`.
    """
    cc_test(
        name = name,
        srcs = srcs or [name + ".cpp"],
        copts = ["-Og"] + copts,
        size = size,
        deps = deps + ["//tests/support:main" if header_only else "//tests/support"],
        **kwargs
    )

# buildifier: disable=unnamed-macro
def ddp_tests(srcs, tags = {}, deps = [], **kwargs):
    """One doctest program for each file. Each starts from the precompiled header.

    Args:
      srcs: The files. Each gives its name to its test.
      tags: The tags of those tests that have any, by name.
      deps: As for `ddp_test`.
      **kwargs: Passed to `ddp_test`.
    """
    names = [src.removesuffix(".cpp") for src in srcs]
    for name in tags:
        if name not in names:
            fail("there are tags for %s, but there is no such test" % name)
    for name in names:
        ddp_test(
            name = name,
            copts = precompiled_copts(_PRECOMPILED),
            tags = tags.get(name, []),
            deps = deps + [_PRECOMPILED],
            **kwargs
        )

def test_cases(name, srcs, deps = [], **kwargs):
    """A library of doctest cases, which several programs link without compiling them again.

    Args:
      name: The target.
      srcs: The files.
      deps: What they need beside the library and the test support.
      **kwargs: Passed to `cc_library`.
    """
    cc_library(
        name = name,
        testonly = True,
        srcs = srcs,
        copts = ["-Og"] + precompiled_copts(_PRECOMPILED),
        linkstatic = True,
        deps = deps + [_PRECOMPILED],
        alwayslink = True,
        **kwargs
    )
