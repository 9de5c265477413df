"""Compares the planner's step times with measured ones, on limited links."""

import json
from dataclasses import dataclass
from statistics import median

from bench.hosts import limit_links, output_on_hosts
from bench.plots import plot
from bench.runs import output_of
from bench.step_times import KIB, MIB, Mlp, rate_text, size_text, time_steps

PLANNER = "bazel-bin/tools/plan"
RATES = (0.5e9, 2e9)
ROUNDS = 15
# This lists the stages and bucket sizes for each model.
TRAINERS = {
    Mlp(8, 1024, 512): [
        ("replicated", 4 * MIB),
        ("replicated", 32 * MIB),
        ("zero1", 4 * MIB),
        ("zero2", 4 * MIB),
        ("zero3", 4 * MIB),
    ],
    Mlp(64, 256, 1024): [("replicated", 256 * KIB), ("replicated", 4 * MIB)],
}


@dataclass(frozen=True)
class Case:
    model: Mlp
    rate: float
    stage: str
    bucket: int
    predicted: float
    measured: float


def measured_link() -> dict[str, object]:
    """Has the planner measure the link, and returns the result as flags for the planner."""
    plan = json.loads(output_on_hosts([PLANNER, "--parameters=1", "--measure", "--json"]))
    link = plan["network"]["between"]
    figures = {"bandwidth": link["bandwidth"] / 1e9, "latency": link["latency"] * 1e6}
    flags: dict[str, object] = {"collectives": "host", "ranks-per-node": 1}
    return flags | {f"between-{name}": figure for name, figure in figures.items()}


def predict(flags: dict[str, object], ranks: int = 2) -> float:
    command = [PLANNER, "--json", *(f"--{name}={value}" for name, value in flags.items())]
    predictions = json.loads(output_of(command))["predictions"]
    return float(next(point["step"] for point in predictions if point["ranks"] == ranks))


def cases_of(model: Mlp, rate: float) -> list[Case]:
    """The planner gets the link's figures and one rank's times, but no two-rank step time."""
    limit_links(rate)
    flags = measured_link()
    flags |= {"parameters": model.depth * model.width**2, "tensors": model.depth}
    timings = time_steps(model, ROUNDS, [f"{stage}:{size}" for stage, size in TRAINERS[model]])
    flags |= {f"{part}-ms": seconds * 1e3 for part, seconds in timings.alone.items()}
    cases = []
    for (stage, size), steps in zip(TRAINERS[model], timings.steps.values(), strict=True):
        flags |= {"precision": "fp32", "sharding": stage}
        flags |= {"bucket-mib": size / MIB, "first-bucket-mib": size / MIB}
        cases.append(Case(model, rate, stage, size, predict(flags), median(steps)))
    return cases


def draw(cases: list[Case]) -> None:
    with plot("planner", width=5) as figure:
        axes = figure.subplots()
        ends = [0, 1.1e3 * max(case.measured for case in cases)]
        low, high = ([end * share for end in ends] for share in (0.85, 1.15))
        axes.fill_between(ends, low, high, color="0.9", label="within 15%")
        axes.plot(ends, ends, color="gray", linewidth=0.8)
        for model, marker in zip(TRAINERS, "os", strict=True):
            for color, rate in enumerate(RATES):
                own = [case for case in cases if (case.model, case.rate) == (model, rate)]
                x, y = [c.measured * 1e3 for c in own], [c.predicted * 1e3 for c in own]
                axes.plot(x, y, f"C{color}{marker}", label=f"{model}, {rate_text(rate)}")
        axes.set(xlabel="measured step, ms", ylabel="predicted step, ms", xlim=ends, ylim=ends)
        axes.legend(loc="upper left", fontsize="small")


def report() -> None:
    cases = [case for model in TRAINERS for rate in RATES for case in cases_of(model, rate)]
    print("| Model | Link | Sharding | Bucket | Predicted | Measured | Error |")
    for case in cases:
        print(f"| {case.model} | {rate_text(case.rate)} | `{case.stage.title()}` ", end="")
        print(f"| {size_text(case.bucket)} | {case.predicted * 1e3:.0f} ms ", end="")
        print(f"| {case.measured * 1e3:.0f} ms | {case.predicted / case.measured - 1:+.1%} |")
    draw(cases)
