"""Finds the header-only libraries, CUDA, MPI and libtorch on the machine. Downloads nothing."""

load(":find_cuda.bzl", "find_cuda")
load(":find_mpi.bzl", "find_mpi")
load(":find_torch.bzl", "find_torch")

_PREFIX_VARIABLES = ["DDP_DEPS_PREFIX", "CONDA_PREFIX"]

# Only the examples and the tools use CLI11 and nlohmann's JSON, and only the tests use doctest.
_HEADER_LIBRARIES = [
    ("cli11", "CLI/CLI.hpp", "include", "libcli11-dev"),
    ("doctest", "doctest/doctest.h", "include", "doctest-dev"),
    ("eigen", "Eigen/Core", "include/eigen3", "libeigen3-dev"),
    ("json", "nlohmann/json.hpp", "include", "nlohmann-json3-dev"),
]

_HEADER_LIBRARY = """\
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

exports_files(["include/{header}"])

filegroup(
    name = "files",
    srcs = glob(["include/**"]),
)

cc_library(
    name = "{target}",
    hdrs = [":files"],
    includes = ["include"],
)
"""

def _installed_headers_impl(ctx):
    given = [ctx.os.environ.get(variable) for variable in _PREFIX_VARIABLES]
    prefixes = [prefix for prefix in given if prefix] + ["/usr/local", "/usr"]
    folder = ctx.attr.header.split("/")[0]
    for prefix in prefixes:
        root = prefix + "/" + ctx.attr.include_dir
        if ctx.path(root + "/" + ctx.attr.header).exists:
            ctx.symlink(root + "/" + folder, "include/" + folder)
            build = _HEADER_LIBRARY.format(header = ctx.attr.header, target = ctx.attr.target)
            ctx.file("BUILD", build)
            return
    fail("{} is not under any of {}. Install {} or set DDP_DEPS_PREFIX.".format(
        ctx.attr.header,
        prefixes,
        ctx.attr.package,
    ))

_installed_headers = repository_rule(
    implementation = _installed_headers_impl,
    attrs = {
        "header": attr.string(mandatory = True, doc = "A header that proves the library is there."),
        "include_dir": attr.string(mandatory = True, doc = "The include path, below a prefix."),
        "package": attr.string(mandatory = True, doc = "What to tell the user to install."),
        "target": attr.string(mandatory = True, doc = "The name of the cc_library."),
    },
    environ = _PREFIX_VARIABLES,
    local = True,
    configure = True,
)

# buildifier: disable=unnamed-macro
def ddp_dependencies():
    """Declares each repository that the caller has not declared already."""
    existing = native.existing_rules()
    for target, header, include_dir, package in _HEADER_LIBRARIES:
        if "ddp_" + target not in existing:
            _installed_headers(
                name = "ddp_" + target,
                header = header,
                include_dir = include_dir,
                package = package,
                target = target,
            )
    if "ddp_cuda" not in existing:
        find_cuda(name = "ddp_cuda")
    if "ddp_mpi" not in existing:
        find_mpi(name = "ddp_mpi")
    if "ddp_torch" not in existing:
        find_torch(name = "ddp_torch")

ddp_deps = module_extension(implementation = lambda _ctx: ddp_dependencies())
