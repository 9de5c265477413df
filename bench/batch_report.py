"""Counts a small GPT's steps to a target loss at each batch size, beside the noise scale."""

import json
import math
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean, geometric_mean

from bench.plots import plot

PROGRAM = "bazel-bin/bench/batch_sweep"
CONTEXT = 16
BATCHES = [2**power for power in range(1, 10)]
SEEDS = range(4)
TARGET = 2.4
FIRST_RATE = 0.008
RATE_STEP = math.sqrt(2)


@dataclass(frozen=True)
class Result:
    """`steps` is infinite if the target was not reached. `noise` is the mean over the steps."""

    rate: float
    steps: float
    noise: float


def most_steps(batch: int) -> int:
    """Returns the step limit of a run, which is several times what a good rate needs."""
    return 1500 + 30_000 // batch


@cache
def looks_of(data: str, batch: int, rate: float, seed: int) -> list[dict[str, float]]:
    flags = {"data": data, "batch": batch, "base-batch": BATCHES[0], "seed": seed}
    flags |= {"lr": rate * BATCHES[0] / batch, "target": TARGET, "steps": most_steps(batch)}
    command = [PROGRAM, *(f"--{name}={value}" for name, value in flags.items())]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0 and "non-finite" not in done.stderr:
        raise RuntimeError(done.stderr)
    return [json.loads(line) for line in done.stdout.splitlines()]


def mean_noise(looks: list[dict[str, float]]) -> float:
    steps = [0, *(look["step"] for look in looks)]
    spans = [(look["critical_batch"], look["step"] - steps[i]) for i, look in enumerate(looks)]
    known = [(noise, span) for noise, span in spans if noise > 0]
    return fmean([noise for noise, _ in known], [span for _, span in known])


def result_of(data: str, batch: int, notch: int) -> Result:
    """Returns the mean over the seeds, at a rate that is `notch` steps above the first."""
    rate = FIRST_RATE * RATE_STEP**notch
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = list(pool.map(partial(looks_of, data, batch, rate), SEEDS))
    if not all(looks and looks[-1]["loss"] <= TARGET for looks in runs):
        return Result(rate, math.inf, math.nan)
    steps = geometric_mean(looks[-1]["step"] for looks in runs)
    return Result(rate, steps, geometric_mean(map(mean_noise, runs)))


def best_notch(data: str, batch: int, notch: int) -> int:
    """Walks from `notch` to a rate that its neighbours do not beat."""
    while True:
        best = min([notch, notch - 1, notch + 1], key=lambda n: result_of(data, batch, n).steps)
        if best == notch:
            return notch
        notch = best


def fit(tokens: list[int], steps: list[float]) -> tuple[float, float]:
    """Fits steps = fewest * (1 + critical / batch), and returns `fewest` and `critical`."""

    def residuals(critical: float) -> list[float]:
        return [math.log(s / (1 + critical / b)) for b, s in zip(tokens, steps, strict=True)]

    def error(critical: float) -> float:
        mean = fmean(residuals(critical))
        return sum((residual - mean) ** 2 for residual in residuals(critical))

    critical = min((1.01**power for power in range(1400)), key=error)
    return math.exp(fmean(residuals(critical))), critical


def draw(tokens: list[int], tuned: list[Result], linear: list[Result], noise: float) -> None:
    fewest, critical = fit(tokens, [result.steps for result in tuned])
    with plot("batch-size") as figure:
        axes = figure.subplots()
        ideal = [tuned[0].steps * tokens[0] / batch for batch in tokens]
        axes.plot(tokens, ideal, ":", color="gray", label="perfect scaling")
        curve = [fewest * (1 + critical / batch) for batch in tokens]
        axes.plot(tokens, curve, color="C0", alpha=0.4, label=f"fit: critical batch {critical:.0f}")
        axes.plot(tokens, [r.steps for r in tuned], "o", color="C0", label="the best rate")
        axes.plot(tokens, [r.steps for r in linear], "s--", color="C1", label="LinearScaling")
        failed = [b for b, r in zip(tokens, linear, strict=True) if math.isinf(r.steps)]
        top = [1.3 * tuned[0].steps] * len(failed)
        axes.plot(failed, top, "x", color="C3", label="LinearScaling: a seed gives up")
        axes.axvline(noise, color="C2", label=f"NoiseScale: {noise:.0f}")
        axes.set(xscale="log", yscale="log", xlabel="tokens in a batch")
        axes.set(ylabel=f"steps to a held-out loss of {TARGET}")
        axes.set_xticks(tokens, map(str, tokens))
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.legend(loc="lower left", fontsize="small")


def report(data: str) -> None:
    notches: list[int] = []
    for batch in BATCHES:
        notches.append(best_notch(data, batch, notches[-1] + 1 if notches else 0))
    tuned = [result_of(data, *run) for run in zip(BATCHES, notches, strict=True)]
    linear = [result_of(data, batch, notches[0] + 2 * i) for i, batch in enumerate(BATCHES)]
    tokens = [CONTEXT * batch for batch in BATCHES]

    print("| Tokens | Best rate | Its steps | Its noise scale | Linear rate | Its steps |")
    for batch, best, scaled in zip(tokens, tuned, linear, strict=True):
        print(f"| {batch} | {best.rate:.3f} | {best.steps:.0f} | {best.noise:.0f} ", end="")
        print(f"| {scaled.rate:.3f} | {scaled.steps:.0f} |")
    fewest, critical = fit(tokens, [result.steps for result in tuned])
    print(f"The fit has {fewest:.0f} steps at the least, and a critical batch of {critical:.0f}.")
    # The plot uses the first run's noise scale, since a user only has that of the run to scale up.
    draw(tokens, tuned, linear, tuned[0].noise)
