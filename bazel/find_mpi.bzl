"""Finds an MPI library through its compiler wrapper. Downloads nothing."""

_PACKAGE = """\
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

filegroup(
    name = "headers",
    srcs = glob(["include/*"], allow_empty = True),
)
"""

_FOUND = _PACKAGE + """
cc_library(
    name = "mpi",
    hdrs = [":headers"],
    includes = ["include"],
    linkopts = %r,
)
"""

_ABSENT = _PACKAGE + """
cc_library(
    name = "mpi",
    target_compatible_with = ["@platforms//:incompatible"],
)
"""

def _find_mpi_impl(ctx):
    wish = ctx.os.environ.get("MPICC") or "mpicc"
    wrapper = ctx.path(wish) if wish.startswith("/") else ctx.which(wish)
    flags = ctx.execute([wrapper, "-show"]).stdout.strip().split(" ") if wrapper else []
    folders = [flag[2:] for flag in flags if flag.startswith("-I") and ctx.path(flag[2:] + "/mpi.h").exists]
    if not folders:
        ctx.file("BUILD", _ABSENT)
        ctx.file("config.bzl", 'MPIRUN = "mpirun"\n')
        return

    for header in ctx.path(folders[0]).readdir():
        if header.basename.startswith("mpi") and header.basename.endswith(".h"):
            ctx.symlink(header, "include/" + header.basename)
    linkopts = [flag for flag in flags if flag[:2] in ["-L", "-l"]]
    ctx.file("BUILD", _FOUND % (linkopts + ["-Wl,-rpath," + flag[2:] for flag in linkopts if flag[:2] == "-L"]))
    launcher = "%s/%s" % (wrapper.dirname, wrapper.basename.replace("mpicc", "mpirun"))
    ctx.file("config.bzl", "MPIRUN = %r\n" % launcher)

find_mpi = repository_rule(
    implementation = _find_mpi_impl,
    environ = ["MPICC", "PATH"],
    local = True,
    configure = True,
    doc = "Asks `$MPICC`, or else `mpicc`. Without one, all that needs MPI is skipped.",
)
