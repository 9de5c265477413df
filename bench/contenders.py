"""The programs of bench/compare, and how they take turns."""

import os
import re
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.runs import Command, output_of

# A contender makes one run, and returns a figure for each size. Lower is better.
Contender = Callable[[], list[float]]
# These are values of Open MPI's parameters.
Settings = dict[str, str]


def program(command: Command, *sizes: int) -> Contender:
    return lambda: [float(word) for word in output_of([*command, *map(str, sizes)]).split()]


def best_of(*settings: Contender) -> Contender:
    """Takes, for each size, the setting that is fastest in this run."""
    return lambda: [min(figures) for figures in zip(*(run() for run in settings), strict=True)]


def on_each_core(alone: Contender) -> Contender:
    """Makes two independent runs at once, and takes the slower."""

    def run_on(core: int) -> list[float]:
        os.sched_setaffinity(0, {core})  # The program inherits this thread's affinity.
        return alone()

    def run() -> list[float]:
        with ThreadPoolExecutor() as pool:
            return max(pool.map(run_on, sorted(os.sched_getaffinity(0))[:2]))

    return run


def ddp(name: str, work: str, *sizes: int, ranks: int = 2) -> Contender:
    return program([f"bazel-bin/bench/{name}", work, str(ranks)], *sizes)


def bare_loop(work: str, *sizes: int) -> Contender:
    return program([f"{os.environ['DDP_PEERS']}/bare_loops", work], *sizes)


def pytorch_command(*words: str) -> Command:
    """PyTorch gets huge pages, as ddp has."""
    return ["env", "THP_MEM_ALLOC_ENABLE=1", sys.executable, "-m", "bench.peers.pytorch", *words]


def pytorch(work: str, *sizes: int) -> Contender:
    return program(pytorch_command(work), *sizes)


def eager_or_compiled(contender: Callable[[Command], Contender]) -> Contender:
    return best_of(contender(pytorch_command()), contender(pytorch_command("--compile")))


def open_mpi(work: str, transport: str, sizes: Sequence[int], more: Settings) -> Contender:
    settings = {"pml": "ob1", "btl": f"self,{transport}", "btl_tcp_if_include": "lo"} | more
    flags = [word for name, value in settings.items() for word in ("--mca", name, value)]
    launcher = ["mpirun", "--allow-run-as-root", "--bind-to", "core", "-n", "2"]
    return program([*launcher, *flags, f"{os.environ['DDP_PEERS']}/open_mpi", work], *sizes)


def two_copies(piece_bytes: int) -> Settings:
    """Makes Open MPI copy through shared memory, and send the first piece without a handshake."""
    limits = ("eager_limit", "rndv_eager_limit", "max_send_size")
    return {"smsc": "^cma"} | {f"btl_sm_{limit}": str(piece_bytes) for limit in limits}


def open_mpi_all_reduce(transport: str, *sizes: int) -> Contender:
    """Runs Open MPI with its own choice of algorithm, and with forced ones."""

    def forced(algorithm: str, segment_bytes: int = 0) -> Settings:
        return {
            "coll_tuned_use_dynamic_rules": "1",
            "coll_tuned_allreduce_algorithm": algorithm,
            "coll_tuned_allreduce_algorithm_segmentsize": str(segment_bytes),
        }

    choices = [{}, *map(forced, ("recursive_doubling", "ring", "rabenseifner"))]
    choices += [forced("segmented_ring", size) for size in (256 << 10, 1 << 20)]
    if transport == "sm":
        choices += [two_copies(256 << 10), two_copies(256 << 10) | choices[-1]]
    return best_of(*(open_mpi("all_reduce", transport, sizes, choice) for choice in choices))


def open_mpi_send(*sizes: int) -> Contender:
    """Runs Open MPI with its default, which is one copy by the kernel, and with two copies."""
    choices = [{}, *(two_copies(kibibytes << 10) for kibibytes in (32, 128, 256))]
    return best_of(*(open_mpi("send", "sm", sizes, choice) for choice in choices))


def gpt_step(command: Command, sequences: int) -> Contender:
    """Returns the seconds of a step, from the last rate that a training run prints."""
    return lambda: [sequences * 64 / float(re.findall(r"(\d+) tokens/s", output_of(command))[-1])]


def ddp_gpt(text: Path, steps: int, ranks: int, sequences: int) -> Contender:
    flags = {"data": text, "steps": steps, "ranks": ranks, "batch": sequences, "sample": 0}
    command = ["bazel-bin/examples/gpt/train", *(f"--{name}={v}" for name, v in flags.items())]

    def run() -> list[float]:
        # The allowed cores are read for each run, since `on_each_core` narrows them.
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))
        return gpt_step(["taskset", "--cpu-list", cores, *command, "--evaluate=1000"], sequences)()

    return run


@dataclass(frozen=True)
class Results:
    """Returns the figures of each contender in each run."""

    runs: list[dict[str, list[float]]]

    def median(self, name: str, index: int = 0) -> float:
        return statistics.median(run[name][index] for run in self.runs)

    def ratios(self, name: str, index: int = 0, over: str = "ddp") -> list[float]:
        """A ratio is taken within each run, since the machine's speed drifts between runs."""
        return [run[name][index] / run[over][index] for run in self.runs]


def take_turns(contenders: Mapping[str, Contender], repeats: int) -> Results:
    return Results([{name: run() for name, run in contenders.items()} for _ in range(repeats)])
