"""A run of DistributedDataParallel on two ranks, which tests/torch/python_test.cpp repeats."""

import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import start_processes

from tests.reference.noise import noise


def train(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Conv2d(4, 2, 3, bias=False),
        nn.BatchNorm2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8, 3),
    )
    for i, tensor in enumerate(net.parameters()):
        centre = 0.75 if tensor.dim() == 1 else 0  # Keeps the ReLUs alive.
        tensor.data = centre + noise(50 * rank + i, tensor.numel()).view(tensor.shape) / 2
    replica = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.02, weight_decay=0.1)
    rows = []
    for step in range(10):
        images = noise(100 + 2 * step + rank, 6 * 3 * 8 * 8).view(6, 3, 8, 8)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(replica(images), torch.arange(6) % 3)
        loss.backward()
        assert all(tensor.grad.abs().mean() > 1e-3 for tensor in net.parameters())
        norm = nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        losses = loss.detach().clone()
        dist.all_reduce(losses)
        state = [x for t in [*net.parameters(), *net.buffers()] for x in t.flatten().tolist()]
        rows.append((f"step{step}", [losses.item() / 2, norm.item(), *state], 7))
    if rank == 0:
        torch.save(rows, f"{folder}/rows")
    dist.destroy_process_group()


def conv_net_rows():
    """After each step: the loss, the gradient's norm, and rank 0's parameters and buffers."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        start_processes(train, (folder,), 2)
        return torch.load(f"{folder}/rows")
