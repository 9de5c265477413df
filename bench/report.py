"""Runs ddp and its peers in turn on two ranks, and prints their times and ratios."""

import argparse
import os
import re
import statistics
import subprocess
import sys
from importlib import metadata
from pathlib import Path

Command = list[str]

PYTORCH: Command = [sys.executable, "-m", "bench.peers.pytorch"]
DDP: Command = ["bazel-bin/bench/measure"]


def output_of(command: Command) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def open_mpi(transport: str) -> Command:
    settings = {"pml": "ob1", "btl": f"self,{transport}", "btl_tcp_if_include": "lo"}
    flags = [word for name, value in settings.items() for word in ("--mca", name, value)]
    launcher = ["mpirun", "--allow-run-as-root", "--bind-to", "core", "-n", "2"]
    return [*launcher, *flags, os.environ["DDP_OPEN_MPI_PEER"]]


def comparisons() -> dict[str, dict[str, Command]]:
    """For each kind of work, the command of each contender. The first is ddp."""
    floats = str(25 * 2**20 // 4)
    parameters = str(16 * 2**20)
    gigabyte_of_state = str(10**9 // 12)
    gloo = [*PYTORCH, "all_reduce", floats]
    return {
        "All-reduce, 25 MiB, in the arena": {
            "ddp": [*DDP, "all_reduce", floats],
            "Open MPI": [*open_mpi("sm"), floats],
            "Gloo": gloo,
        },
        "All-reduce, 25 MiB, in a std::vector": {
            "ddp": [*DDP, "all_reduce_vector", floats],
            "Open MPI": [*open_mpi("sm"), floats],
        },
        "All-reduce, 25 MiB, over loopback TCP": {
            "ddp": [*DDP, "all_reduce_tcp", floats],
            "Open MPI": [*open_mpi("tcp"), floats],
            "Gloo": gloo,
        },
        "Clip + AdamW + zero, 16M parameters": {
            "ddp": [*DDP, "update", parameters],
            "PyTorch": [*PYTORCH, "update", parameters],
        },
        "The same with the all-reduce": {
            "ddp": [*DDP, "step", parameters],
            "PyTorch": [*PYTORCH, "step", parameters],
        },
        "The same with Zero1": {
            "ddp": [*DDP, "step_zero1", parameters],
            "ddp, Replicated": [*DDP, "step", parameters],
            "PyTorch": [*PYTORCH, "step", parameters],
        },
        "A step of a libtorch MLP, 8 x 1024 x 1024": {
            "ddp": ["bazel-bin/bench/libtorch_mlp"],
            "PyTorch DDP": [*PYTORCH, "mlp"],
        },
        "A blocking save of 1 GB": {
            "ddp": [*DDP, "save", gigabyte_of_state],
            "torch.save and fsync": [*PYTORCH, "save", gigabyte_of_state],
        },
        "The stall of a background save of 1 GB": {
            "ddp": [*DDP, "save_in_background", gigabyte_of_state],
            "memcpy": [*DDP, "copy_state", gigabyte_of_state],
        },
    }


def print_rows(work: str, runs: list[dict[str, float]]) -> None:
    """A ratio is taken within each run, since the machine's speed drifts between runs."""
    times = {name: statistics.median(run[name] for run in runs) * 1e3 for name in runs[0]}
    ours = times.pop("ddp")
    for peer, theirs in times.items():
        ratios = [run[peer] / run["ddp"] for run in runs]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(runs) > 1 else ""
        ratio = f"{statistics.median(ratios):.2f}{spread}"
        print(f"| {work} | {ours:.2f} ms | {peer} | {theirs:.2f} ms | {ratio} |", flush=True)


def compare(work: str, commands: dict[str, Command], repeats: int) -> None:
    runs = [{name: float(output_of(c)) for name, c in commands.items()} for _ in range(repeats)]
    print_rows(work, runs)


def compare_gpt(text: Path, steps: int) -> None:
    flags = [f"--data={text}", f"--steps={steps}", "--ranks=2", "--sample=0"]
    outputs = {
        "ddp": output_of(["bazel-bin/examples/gpt/train", *flags]),
        "PyTorch DDP": output_of([*PYTORCH, "gpt", str(text), str(steps)]),
    }
    rates = {name: float(re.findall(r"(\d+) tokens/s", out)[-1]) for name, out in outputs.items()}
    print_rows("A step of the small GPT", [{name: 12 * 64 / rate for name, rate in rates.items()}])
    losses = (f"{name} {out.split()[-1]}" for name, out in outputs.items())
    print(f"\nValidation loss after {steps} steps: {', '.join(losses)}")


def print_spreads(heading: str, runs: list[dict[str, float]], digits: int = 0) -> None:
    print(f"| {heading} | Median (range) |\n| --- | --- |")
    for name in runs[0]:
        values = [run[name] for run in runs]
        spread = f"{min(values):.{digits}f} to {max(values):.{digits}f}"
        print(f"| {name} | {statistics.median(values):.{digits}f} ({spread}) |")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def chosen_text(parser: argparse.ArgumentParser, data: str | None) -> Path:
    """The file that `--data` names, from where the user started, or else the project's own."""
    text = Path("bazel-bin/examples/common/project_text.txt")
    if data:
        text = Path(os.environ["DDP_WORKING_DIRECTORY"]) / data
    if not text.is_file():
        parser.error(f"{text} is not a file")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/compare", description=__doc__)
    parser.add_argument("--data", help="a text for the GPT [the project's own]")
    parser.add_argument("--steps", type=positive, default=2000, help="of the GPT [2000]")
    parser.add_argument("--repeats", type=positive, default=7, help="of the other rows [7]")
    parser.add_argument("--only", default="", help="only the rows whose names hold this text")
    flags = parser.parse_args()
    text = chosen_text(parser, flags.data)

    mpi_version = output_of(["mpirun", "--version"]).splitlines()[0].split()[-1]
    print(f"PyTorch {metadata.version('torch')}, Open MPI {mpi_version}\n")
    print("| Work | ddp | Peer | Its time | Ratio |\n| --- | --- | --- | --- | --- |")
    for work, commands in comparisons().items():
        if flags.only in work:
            compare(work, commands, flags.repeats)
    if flags.only in "A step of the small GPT":
        compare_gpt(text, flags.steps)


if __name__ == "__main__":
    main()
