"""Finds the launchers that the tests start. A test whose launcher is absent is skipped."""

def _find_launchers_impl(ctx):
    paths = {
        "mpich": ctx.which("mpirun.mpich"),
        "open_mpi": ctx.which("mpirun.openmpi"),
        "torchrun": ctx.os.environ.get("DDP_TORCHRUN") or ctx.which("torchrun"),
    }
    ctx.file("BUILD")
    ctx.file("config.bzl", "LAUNCHERS = %r\n" % {name: str(path or "") for name, path in paths.items()})

find_launchers = repository_rule(
    implementation = _find_launchers_impl,
    environ = ["DDP_TORCHRUN", "PATH"],
    local = True,
    configure = True,
)
