"""Runs bench/step_times.cpp on two hosts."""

from dataclasses import dataclass
from statistics import median

from bench.hosts import output_on_hosts

KIB = 1 << 10
MIB = 1 << 20


@dataclass(frozen=True)
class Mlp:
    depth: int
    width: int
    batch: int

    def __str__(self) -> str:
        return f"{self.depth} × {self.width}², batch {self.batch}"  # noqa: RUF001


@dataclass(frozen=True)
class Timings:
    """Times are in seconds. `alone` has one rank's medians, and `steps` each trainer's rounds."""

    alone: dict[str, float]
    steps: dict[str, list[float]]


def time_steps(model: Mlp, rounds: int, trainers: list[str]) -> Timings:
    numbers = (model.depth, model.width, model.batch, rounds)
    output = output_on_hosts(["bazel-bin/bench/step_times", *map(str, numbers), *trainers])
    lines = (map(float, line.split()) for line in output.splitlines())
    forward, backward, update, *steps = map(list, zip(*lines, strict=True))
    alone = {"forward": median(forward), "backward": median(backward), "update": median(update)}
    return Timings(alone, dict(zip(trainers, steps, strict=True)))


def size_text(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def rate_text(bits_per_second: float) -> str:
    return f"{bits_per_second / 1e9:g} Gbit/s"
