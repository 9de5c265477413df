"""What the reports share: running programs, their flags, and printing spreads."""

import argparse
import os
import statistics
import subprocess
from pathlib import Path

Command = list[str]

# PyTorch is fastest with huge pages and with a malloc that keeps what is freed.
TUNED = ["env", "THP_MEM_ALLOC_ENABLE=1", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**40}"]


def output_of(command: Command) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def ratio_text(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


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
