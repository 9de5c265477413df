"""Finds the libtorch that `LIBTORCH` names. Downloads nothing."""

_PACKAGE = """\
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])
"""

_FOUND = _PACKAGE + """
cc_library(
    name = "torch",
    hdrs = glob(["include/**/*.h"]),
    includes = ["include", "include/torch/csrc/api/include"],
    linkopts = %r,
)
"""

_ABSENT = _PACKAGE + """
cc_library(
    name = "torch",
    target_compatible_with = ["@platforms//:incompatible"],
)
"""

def _find_torch_impl(ctx):
    root = ctx.os.environ.get("LIBTORCH")
    has_cuda = bool(root) and root.startswith("/") and ctx.path(root + "/lib/libtorch_cuda.so").exists
    ctx.file("config.bzl", "TORCH_HAS_CUDA = %r\n" % has_cuda)
    if not root:
        ctx.file("BUILD", _ABSENT)
        return
    if not root.startswith("/") or not ctx.path(root + "/lib/libtorch.so").exists:
        fail("LIBTORCH must be an absolute path with lib/libtorch.so below it, not " + root)

    ctx.symlink(root + "/include", "include")

    # pip installs NVRTC beside libtorch, and Python loads it by its path. A program needs it in
    # DT_RPATH, the only search path that also serves NVRTC's own dlopen.
    nvrtc = [root + "/../nvidia/" + name + "/lib" for name in ["cu13", "cuda_nvrtc"]]
    found = ["-Wl,--disable-new-dtags,-rpath," + folder for folder in nvrtc if ctx.path(folder).exists]
    ctx.file("BUILD", _FOUND % (found + [
        "-L" + root + "/lib",
        "-Wl,-rpath," + root + "/lib",
        # A program names nothing in libtorch.so, whose only job is to load the CUDA back end.
        "-Wl,--push-state,--no-as-needed,-ltorch,--pop-state",
        "-ltorch_cpu",
        "-lc10",
    ]))

find_torch = repository_rule(
    implementation = _find_torch_impl,
    environ = ["LIBTORCH"],
    local = True,
    configure = True,
    doc = "Without `$LIBTORCH`, all that needs libtorch is skipped.",
)
