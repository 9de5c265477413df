"""Compiles .cu files with the machine's nvcc. Where there is no CUDA, dependants are skipped."""

load("@ddp_cuda//:config.bzl", "NVCC")
load("@rules_cc//cc:defs.bzl", "cc_library")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")

# One pass of the compiler gives code for A100, H100 and B200, and PTX for any later GPU.
DEFAULT_GENCODE = "arch=compute_80,code=[compute_80,sm_80,sm_90,sm_100]"

def _nvcc_impl(ctx):
    contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps]
    args = ctx.actions.args()
    args.add_all(["-std=c++20", "-I."])

    # Without this, a rule that calls a host function compiles, to a kernel that does nothing.
    args.add("-Werror=cross-execution-space-call")

    # nvcc optimises only the kernels by itself, and the host's code must follow Bazel's mode.
    if ctx.var["COMPILATION_MODE"] == "opt":
        args.add("-Xcompiler=-O2")

    # The build's own flags reach the host compiler. -Wpedantic would refuse nvcc's line markers.
    for flag in ctx.fragments.cpp.copts:
        if flag == "-Werror":
            args.add("-Werror=all-warnings")
        elif flag != "-Wpedantic":
            args.add(flag.replace(",", "\\,"), format = "-Xcompiler=%s")
    args.add_all(ctx.attr.flags)

    for context in contexts:
        args.add_all(context.defines, format_each = "-D%s")
        args.add_all(context.includes, format_each = "-I%s")
        args.add_all(context.quote_includes, format_each = "-I%s")
        args.add_all(context.system_includes, before_each = "-isystem")
    args.add_all([ctx.file.src, "-o", ctx.outputs.out])
    ctx.actions.run(
        executable = NVCC,
        arguments = [args],
        inputs = depset([ctx.file.src], transitive = [context.headers for context in contexts]),
        outputs = [ctx.outputs.out],
        mnemonic = "Nvcc",
        progress_message = "Compiling {} with nvcc".format(ctx.file.src.short_path),
        use_default_shell_env = True,  # nvcc finds g++ through PATH.
    )

nvcc = rule(
    implementation = _nvcc_impl,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo], doc = "Whose headers it may include."),
        "flags": attr.string_list(doc = "For nvcc. They say what kind of file to make."),
        "out": attr.output(mandatory = True),
        "src": attr.label(allow_single_file = [".cu", ".ptx"], mandatory = True),
    },
    fragments = ["cpp"],
    doc = "Runs nvcc on one file.",
)

def cuda_object(name, src, flags = [], gencode = DEFAULT_GENCODE, **kwargs):
    """Compiles one .cu file to a position-independent object, and returns that file's name."""
    nvcc(
        name = name + "_object",
        src = src,
        out = name + ".o",
        flags = ["-c", "-no-compress", "-Xcompiler=-fPIC", "-gencode=" + gencode] + flags,
        **kwargs
    )
    return name + ".o"

def cuda_library(name, src, deps = [], flags = [], gencode = DEFAULT_GENCODE, testonly = False, tags = [], **kwargs):
    """A `cc_library` made of one .cu file.

    Args:
      name: The target.
      src: The .cu file.
      deps: As for `cc_library`. They must provide CUDA's headers, as `@ddp//:nccl` does.
      flags: Further flags for nvcc.
      gencode: The GPUs to compile for.
      testonly: As for any rule.
      tags: As for any rule.
      **kwargs: Passed to `cc_library`.
    """
    cc_library(
        name = name,
        srcs = [cuda_object(name, src, flags, gencode, deps = deps, tags = tags, testonly = testonly)],
        linkstatic = True,
        tags = tags,
        testonly = testonly,
        deps = deps,
        **kwargs
    )
