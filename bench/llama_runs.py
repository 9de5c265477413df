"""Runs the Llama example and its peer on the same batches, and reads what they report."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.runs import Command

# The first steps allocate, and may compile.
WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Run:
    steps: list[dict[str, float]]
    output: str
    # This is the memory probe's highest reading, or 0 without a probe.
    peak_bytes: int

    @property
    def losses(self) -> list[float]:
        return [step["loss"] for step in self.steps]

    def seconds(self, part: str = "step", warm_up: int = WARM_UP_STEPS) -> float:
        return statistics.median(step[f"seconds/{part}"] for step in self.steps[warm_up:])


def example(program: str | Path, *, autocast: bool = False) -> Command:
    mixed = ["--precision=bf16", "--autocast"] if autocast else []
    return [str(program), "--no-shuffle", "--evaluate=1", *mixed]


def peer(*, autocast: bool = False) -> Command:
    return [sys.executable, "-m", "bench.peers.llama", *(["--autocast"] if autocast else [])]


def host_bytes(parent: int) -> int:
    """The proportional set size of a process and its children, so a shared page counts once."""
    total = 0
    try:
        children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
        for process in parent, *children:
            words = Path(f"/proc/{process}/smaps_rollup").read_text().split()
            total += 1024 * int(words[words.index("Pss:") + 1])
    except (OSError, ValueError):
        pass  # A process has just ended, so this is not the peak.
    return total


def train(command: Command, probe: Callable[[int], int] | None = None, **flags: object) -> Run:
    """`probe` gets the process id. It can slow the run down, so time a run without one."""
    with tempfile.TemporaryDirectory() as folder:
        metrics, log = Path(folder, "metrics"), Path(folder, "log")
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        peak = 0
        with (
            log.open("w") as output,
            subprocess.Popen([*command, *words, f"--metrics={metrics}"], stdout=output) as process,
        ):
            while probe and process.poll() is None:
                peak = max(peak, probe(process.pid))
                time.sleep(0.005)
        if process.returncode != 0:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        lines = map(json.loads, metrics.read_text().splitlines())
        return Run([line for line in lines if "loss" in line], log.read_text(), peak)


def largest_difference(ours: Run, theirs: Run) -> float:
    return max(abs(a - b) for a, b in zip(ours.losses, theirs.losses, strict=True))
