"""How time and memory grow with each size of a job."""

import statistics
from pathlib import Path

from bench.contenders import ddp_gpt, program, take_turns


def print_growth(
    name: str, usual: dict[str, int], changes: dict[str, int], times: list[str], repeats: int
) -> None:
    """The program takes the sizes of `usual`, and prints the `times` and then a rank's memory."""
    jobs = {"usual": usual} | {size: usual | {size: usual[size] * n} for size, n in changes.items()}
    runs = {size: program([f"bazel-bin/bench/{name}"], *job.values()) for size, job in jobs.items()}
    results = take_turns(runs, repeats)
    figures = range(len(times) + 1)

    *seconds, memory = (results.median("usual", i) for i in figures)
    print(f"\n| Job | {' | '.join(times)} | Memory a rank |\n|{' --- |' * (len(figures) + 1)}")
    print(f"| Usual | {''.join(f'{s * 1e3:.3g} ms | ' for s in seconds)}{memory / 1e6:.3g} MB |")
    for size, factor in changes.items():
        ratios = (statistics.median(results.ratios(size, i, "usual")) for i in figures)
        print(f"| {factor} times the {size} | {' | '.join(f'{r:.2f}' for r in ratios)} |")


def report(text: Path, steps: int, repeats: int) -> None:
    print_growth(
        "growth",
        {"ranks": 2, "parameters": 8_000_000, "tensors": 10_000, "steps": 40},
        {"parameters": 10, "tensors": 10, "steps": 10, "ranks": 4},
        ["Building", "The steps", "A save and a load"],
        repeats,
    )
    print_growth(
        "pipeline_growth",
        {"stages": 8, "micro-batches": 32},
        {"stages": 10, "micro-batches": 10},
        ["Building", "The first step", "A later step"],
        repeats,
    )
    gpts = {str(ranks): ddp_gpt(text, steps, ranks, sequences=48) for ranks in (2, 8)}
    ratio = statistics.median(take_turns(gpts, repeats).ratios("8", over="2"))
    print(f"\nThe GPT at a global batch of 48 takes {ratio:.2f} times as long on 8 ranks as on 2.")
