"""How time and memory grow with the parameters, the tensors, the steps and the ranks."""

import statistics
from pathlib import Path

from bench.contenders import ddp_gpt, program, take_turns

USUAL = {"ranks": 2, "parameters": 8_000_000, "tensors": 10_000, "steps": 40}
CHANGES = {"parameters": 10, "tensors": 10, "steps": 10, "ranks": 4}
FIGURES = ["Building", "The steps", "A save and a load", "Memory a rank"]


def report(text: Path, steps: int, repeats: int) -> None:
    jobs = {"usual": USUAL} | {name: USUAL | {name: USUAL[name] * n} for name, n in CHANGES.items()}
    runs = {name: program(["bazel-bin/bench/growth"], *job.values()) for name, job in jobs.items()}
    results = take_turns(runs, repeats)
    *seconds, memory = (results.median("usual", i) for i in range(len(FIGURES)))
    print(f"\n| Job | {' | '.join(FIGURES)} |\n|{' --- |' * (len(FIGURES) + 1)}")
    print(f"| Usual | {''.join(f'{s * 1e3:.0f} ms | ' for s in seconds)}{memory / 1e6:.0f} MB |")
    for name, factor in CHANGES.items():
        ratios = (statistics.median(results.ratios(name, i, "usual")) for i in range(len(FIGURES)))
        print(f"| {factor} times the {name} | {' | '.join(f'{r:.2f}' for r in ratios)} |")

    gpts = {str(ranks): ddp_gpt(text, steps, ranks, sequences=48) for ranks in (2, 8)}
    ratio = statistics.median(take_turns(gpts, repeats).ratios("8", over="2"))
    print(f"\nThe GPT at a global batch of 48 takes {ratio:.2f} times as long on 8 ranks as on 2.")
