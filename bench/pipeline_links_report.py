"""Compares the planner's step times with those of pipelines that sleep, on limited links."""

from dataclasses import dataclass

from bench.hosts import limit_links, output_on_hosts
from bench.planner_report import measured_link, predict
from bench.step_times import rate_text

PROGRAM = "bazel-bin/bench/pipeline_links"
# A message of 1 MiB takes 8 ms on the first link, and 84 ms on the second.
RATES = (1e9, 0.1e9)
LAYERS = 8
LAYER_PARAMETERS = 1 << 18
JOB: dict[str, object] = {"layers": LAYERS, "tokens": 512, "width": 512, "micro-batches": 8}
JOB |= {"forward-ms": 80, "backward-ms": 160, "precision": "fp32"}
JOB |= {"bucket-mib": 1, "first-bucket-mib": 1}


@dataclass(frozen=True)
class Case:
    data: int
    pipeline: int
    stages: int
    schedule: str = "1f1b"
    sharding: str = "replicated"
    tied: int = 0

    def flags(self) -> dict[str, object]:
        own = {name: value for name, value in vars(self).items() if name != "data"}
        return JOB | own | {"parameters": LAYERS * LAYER_PARAMETERS + self.tied}

    def __str__(self) -> str:
        extra = ", tied weights" if self.tied else ""
        mesh = f"{self.data} x {self.pipeline} | {self.stages}"
        return f"{mesh} | {self.schedule}{extra} | `{self.sharding.title()}`"


CASES = (
    Case(1, 2, 2),
    Case(1, 2, 4),
    Case(1, 2, 2, "zero-bubble"),
    Case(1, 2, 2, tied=4 * LAYER_PARAMETERS),
    Case(1, 4, 4),
    Case(1, 4, 8, "zero-bubble"),
    Case(2, 2, 2),
    Case(2, 2, 2, sharding="zero2"),
    Case(2, 2, 4, sharding="zero2"),
)


def report() -> None:
    """The planner gets the link's figures and the times of the sleeps, but no measured step."""
    print("| Link | Data x pipeline | Stages | Schedule | Sharding ", end="")
    print("| Predicted | Measured | Error |")
    for rate in RATES:
        limit_links(rate, hosts=4)
        link = measured_link()
        for case in CASES:
            ranks = case.data * case.pipeline
            words = [f"{name}={value}" for name, value in case.flags().items()]
            measured = float(output_on_hosts([PROGRAM, *words], ranks))
            predicted = predict(case.flags() | link | {"ranks": ranks}, ranks)
            print(f"| {rate_text(rate)} | {case} | {predicted * 1e3:.0f} ms ", end="")
            print(f"| {measured * 1e3:.0f} ms | {predicted / measured - 1:+.1%} |", flush=True)
