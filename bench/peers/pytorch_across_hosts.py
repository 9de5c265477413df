"""PyTorch's side of bench/links: as bench/across_hosts.cpp, with Gloo.

`ROWS WORK...` prints the seconds that each WORK takes. A number is a step with buckets of that
many MiB.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn


def seconds_in_a_row(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3 + 9):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    seconds = torch.tensor(statistics.median(times[3:]))
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def time_all_reduce() -> float:
    gradients = torch.zeros(8 * 1024 * 1024)
    return seconds_in_a_row(lambda: dist.all_reduce(gradients))


def time_step(rows: int, mebibytes: int) -> float:
    model = nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(1024, 1024), nn.ReLU())))
    inputs, targets = torch.randn(2, rows, 1024)
    replica = nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=mebibytes, gradient_as_bucket_view=True, static_graph=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        ((replica(inputs) - targets).square().sum() / rows).backward()
        optimizer.step()

    return seconds_in_a_row(step)


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rows, *works = sys.argv[1:]
    for work in works:
        seconds = time_all_reduce() if work == "all_reduce" else time_step(int(rows), int(work))
        if dist.get_rank() == 0:
            print(seconds)
        gc.collect()  # A replica that lived on would keep Gloo's threads until Python's exit.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
