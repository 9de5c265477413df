"""PyTorch's side of bench/links: as bench/across_hosts.cpp, with Gloo."""

import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from bench.peers.pytorch import median_seconds


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    layers = (part for _ in range(8) for part in (nn.Linear(1024, 1024, bias=False), nn.ReLU(True)))
    model = nn.Sequential(*layers)
    replica = nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=4, gradient_as_bucket_view=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    inputs = torch.rand(1024, 1024) * 2 - 1
    gradients = torch.zeros(8 * 1024 * 1024)

    def step() -> None:
        optimizer.zero_grad()
        outputs = replica(inputs)
        outputs.backward(outputs.detach())
        optimizer.step()

    works: dict[str, Callable[[], object]] = {
        "all_reduce": lambda: dist.all_reduce(gradients),
        "step": step,
    }
    for name in sys.argv[1:]:
        seconds = median_seconds(lambda: None, works[name], trials=9)
        if dist.get_rank() == 0:
            print(seconds)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
