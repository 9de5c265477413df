"""Trains one libtorch model with ddp and with PyTorch DDP, on two hosts and at two rates."""

import argparse
import statistics
import sys

from bench.hosts import limit_links, output_on_hosts
from bench.runs import TUNED, Command, positive, ratio_text

DDP: Command = ["bazel-bin/bench/libtorch_across_hosts"]
PYTORCH: Command = [sys.executable, "-m", "bench.peers.pytorch_across_hosts"]
GIGABITS = [1, 10]
# A layer has 4 MiB, so smaller buckets would be the same as the first of these.
PYTORCH_BUCKET_MIB = ["4", "8", "25"]
STEPS = {
    "default": "ddp with its defaults",
    "tuned": "`TunedBuckets`",
    "zero1": "`Zero1`",
    "overlap_gather": "`Zero1` with `overlap_gather`",
}

Run = dict[str, float]


def seconds_of(program: Command, rows: int, *works: str) -> list[float]:
    output = output_on_hosts([*TUNED, *program, str(rows), *works])
    return [float(line) for line in output.split()]


def measure(rows: int) -> Run:
    works = ["passes", "all_reduce", *STEPS]
    run = dict(zip(works, seconds_of(DDP, rows, *works), strict=True))
    gloo, *steps = seconds_of(PYTORCH, rows, "all_reduce", *PYTORCH_BUCKET_MIB)
    return run | {"gloo": gloo, "pytorch": min(steps)}


def print_row(name: str, work: str, baseline: str | None, by_rate: list[list[Run]]) -> None:
    cells = [name]
    for runs in by_rate:
        cells.append(f"{statistics.median(run[work] for run in runs) * 1e3:.0f} ms")
        ratios = [run[baseline] / run[work] for run in runs] if baseline else []
        cells.append(ratio_text(ratios) if ratios else "")
    print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/links", description=__doc__)
    parser.add_argument("--repeats", type=positive, default=3, help="[3]")
    parser.add_argument("--rows", type=positive, default=256, help="of each rank's batch [256]")
    given = parser.parse_args()
    by_rate = []
    for gigabits in GIGABITS:
        limit_links(gigabits * 1e9)
        by_rate.append([measure(given.rows) for _ in range(given.repeats)])

    print("\n| Work |", *(f"At {gigabits} Gbit/s | Speedup |" for gigabits in GIGABITS))
    print("| --- |" + " --- | --- |" * len(GIGABITS))
    print_row("The forward and backward passes alone", "passes", None, by_rate)
    print_row("Gloo's all-reduce", "gloo", None, by_rate)
    print_row("ddp's all-reduce", "all_reduce", "gloo", by_rate)
    print_row("A step of PyTorch DDP", "pytorch", None, by_rate)
    for work, name in STEPS.items():
        print_row(name, work, "pytorch", by_rate)


if __name__ == "__main__":
    main()
