"""Precompiles the headers that many tests share, which would otherwise be parsed for each."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")
load("@rules_cc//cc/common:cc_common.bzl", "cc_common")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")

def _precompile(ctx, toolchain, context, header):
    output = ctx.actions.declare_file(header.basename + ".gch")
    features = cc_common.configure_features(
        ctx = ctx,
        cc_toolchain = toolchain,
        requested_features = ctx.features,
        unsupported_features = ctx.disabled_features,
    )

    # With -MD, the output records its headers, and -fpch-deps reports them to Bazel for each test.
    own_flags = ["-MD", "-MF/dev/null", "-xc++-header"]
    variables = cc_common.create_compile_variables(
        feature_configuration = features,
        cc_toolchain = toolchain,
        source_file = header.path,
        output_file = output.path,
        user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts + ctx.attr.copts + own_flags,
        include_directories = context.includes,
        quote_include_directories = context.quote_includes,
        system_include_directories = context.system_includes,
        preprocessor_defines = context.defines,
    )
    action = {"action_name": "c++-compile", "feature_configuration": features}
    ctx.actions.run(
        executable = cc_common.get_tool_for_action(**action),
        arguments = cc_common.get_memory_inefficient_command_line(variables = variables, **action),
        inputs = depset([header], transitive = [context.headers, toolchain.all_files]),
        outputs = [output],
        mnemonic = "Precompile",
        use_default_shell_env = True,
    )
    return output

def _precompiled_header_impl(ctx):
    toolchain = find_cpp_toolchain(ctx)
    deps = cc_common.merge_cc_infos(cc_infos = [dep[CcInfo] for dep in ctx.attr.deps])
    header = ctx.actions.declare_file(ctx.label.name + ".hpp")
    ctx.actions.write(header, "".join(["#include <%s>\n" % name for name in ctx.attr.libraries] +
                                      ['#include "%s"\n' % name for name in ctx.attr.headers]))
    files = [header]

    # clang records absolute paths, which differ in each sandbox.
    if toolchain.compiler == "gcc":
        files.append(_precompile(ctx, toolchain, deps.compilation_context, header))
    own = CcInfo(compilation_context = cc_common.create_compilation_context(headers = depset(files)))
    return [DefaultInfo(files = depset([header])), cc_common.merge_cc_infos(cc_infos = [own, deps])]

precompiled_header = rule(
    implementation = _precompiled_header_impl,
    attrs = {
        "copts": attr.string_list(doc = "Those of the tests that use it."),
        "deps": attr.label_list(providers = [CcInfo], doc = "Whose headers it may include."),
        "headers": attr.string_list(doc = "The project's headers, by their paths."),
        "libraries": attr.string_list(doc = "Headers that are included in angle brackets."),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
    doc = "A test lists it in `deps`, and adds the flags of `precompiled_copts`.",
)

def precompiled_copts(label):
    """The flags with which g++ starts each file from a `precompiled_header`."""
    return select({
        "//tests:gcc": ["-include", "$(location %s)" % label, "-fpch-deps", "-Winvalid-pch"],
        "//conditions:default": [],
    })
