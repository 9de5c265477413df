"""Compares `TunedBuckets` with a sweep of fixed sizes, on a fast link and on a slow one."""

from statistics import median

from matplotlib.axes import Axes

from bench.hosts import limit_links
from bench.plots import plot
from bench.step_times import KIB, Mlp, rate_text, size_text, time_steps

MODEL = Mlp(512, 64, 256)
# The model's tensors are so small that latency matters, and its passes are long enough for the slow
# link. The bucket sizes range from one tensor to the whole model.
SIZES = [16 * KIB << doublings for doublings in range(10)]
RATES = (10e9, 1e9)
ROUNDS = 41


def sweep(rate: float, axes: Axes) -> None:
    limit_links(rate)
    trainers = [f"replicated:{size}" for size in SIZES]
    trainers += ["default", "tuned"]
    *fixed, default, tuned = time_steps(MODEL, ROUNDS, trainers).steps.values()
    times = [median(steps) * 1e3 for steps in fixed]
    best = times.index(min(times))
    # A ratio is taken within each round, since the machine's speed drifts between rounds.
    ratio = median(ours / theirs for ours, theirs in zip(tuned, fixed[best], strict=True))
    print(f"| {rate_text(rate)} | {times[best]:.0f} ms, at {size_text(SIZES[best])} ", end="")
    print(f"| {max(times):.0f} ms | {median(default) * 1e3:.0f} ms ", end="")
    print(f"| {median(tuned) * 1e3:.0f} ms | {ratio - 1:+.1%} |", flush=True)

    axes.plot(SIZES, times, "o-", label="SizedBuckets")
    axes.axhline(median(default) * 1e3, color="gray", linestyle=":", label="its default sizes")
    axes.axhline(median(tuned) * 1e3, color="C1", label="TunedBuckets")
    axes.set(title=rate_text(rate), xscale="log", xlabel="bucket size")
    axes.set_ylim(0, 1.1 * max(times))
    axes.set_xticks(SIZES[::3], map(size_text, SIZES[::3]), fontsize="small")
    axes.minorticks_off()


def report() -> None:
    print("| Link | The best size | The worst | The default | `TunedBuckets` | Beyond the best |")
    with plot("buckets", height=3) as figure:
        panels = [figure.add_subplot(1, len(RATES), i + 1) for i in range(len(RATES))]
        for rate, axes in zip(RATES, panels, strict=True):
            sweep(rate, axes)
        panels[0].set_ylabel("step, ms")
        panels[0].legend(loc="lower left")
