"""Sets the links so that the gradients take as long as the backward pass, and measures on them."""

import argparse
import sys

from bench.hosts import limit_links, output_on_hosts
from bench.runs import Command, positive, print_spreads

DDP: Command = ["bazel-bin/bench/across_hosts"]
PYTORCH: Command = [sys.executable, "-m", "bench.peers.pytorch_across_hosts"]
# Each of two ranks sends this many bits in an all-reduce.
GRADIENT_BITS = 8 * 1024**2 * 32


def seconds_of(program: Command, *works: str) -> list[float]:
    return [float(line) for line in output_on_hosts([*program, *works]).split()]


def measure(rate: float) -> dict[str, float]:
    backward, reducing, step, serial = seconds_of(
        DDP, "backward", "all_reduce", "step", "step_without_overlap"
    )
    gloo_reducing, pytorch_step = seconds_of(PYTORCH, "all_reduce", "step")
    return {
        "The backward pass, ms": backward * 1e3,
        "The all-reduce, ms": reducing * 1e3,
        "The ring's share of the link's rate, %": GRADIENT_BITS / reducing / rate * 100,
        "Gloo's share of it, %": GRADIENT_BITS / gloo_reducing / rate * 100,
        "A step without `ready`, ms": serial * 1e3,
        "A step, ms": step * 1e3,
        "Hidden, of the shorter of the first two, %": (serial - step)
        / min(backward, reducing)
        * 100,
        "PyTorch DDP's step, ms": pytorch_step * 1e3,
        "Its ratio to ddp's, %": pytorch_step / step * 100,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/links", description=__doc__)
    parser.add_argument("--repeats", type=positive, default=3, help="[3]")
    repeats = parser.parse_args().repeats
    rate = GRADIENT_BITS / seconds_of(DDP, "backward")[0]
    limit_links(rate)
    runs = [measure(rate) for _ in range(repeats)]
    print_spreads(f"At {rate / 1e6:.0f} Mbit/s", runs)


if __name__ == "__main__":
    main()
