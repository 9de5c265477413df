"""PyTorch's side of bench/compare, on two ranks with Gloo.

`WORK SIZE...` prints the seconds that WORK takes at each size. `gpt STEPS FILE` trains as the
example does. With `--compile` first, a step goes through torch.compile.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import TypeVar, cast
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.multiprocessing.spawn import start_processes

from examples.gpt import reference

RANKS = 2
COMPILES = "--compile" in sys.argv

Function = TypeVar("Function", bound=Callable[..., object])


def as_asked(function: Function) -> Function:
    return cast(Function, torch.compile(function)) if COMPILES else function


def median_seconds(
    prepare: Callable[[], object], work: Callable[[], object], trials: int = 21
) -> float:
    """The same trials as in bench/timing.hpp."""
    results = []
    for _ in range(trials // 10 + 1 + trials):
        prepare()
        dist.barrier()
        start = time.perf_counter()
        work()
        seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        results.append(seconds.item())
    return statistics.median(results[-trials:])


def all_reduce(elements: int) -> float:
    data = torch.empty(elements)
    trials = min(max(2**28 // data.nbytes, 7), 200)
    return median_seconds(lambda: data.fill_(1), lambda: dist.all_reduce(data), trials)


def step(elements: int) -> float:
    """One tensor, whose gradient stays in place, as DDP's bucket views do."""
    tensor = torch.zeros(elements)
    gradient = tensor.grad = torch.zeros(elements)
    optimizer = torch.optim.AdamW([tensor], fused=not COMPILES)

    @as_asked
    def update() -> None:
        torch.nn.utils.clip_grad_norm_([tensor], 1.0, foreach=True)
        optimizer.step()
        gradient.zero_()

    def work() -> None:
        dist.all_reduce(gradient)  # DDP also divides, which is left out here in PyTorch's favour.
        update()

    return median_seconds(lambda: gradient.fill_(0.5), work)


class Weights(torch.nn.Module):
    """One tensor. Its backward pass costs nothing, since the gradient exists already."""

    def __init__(self, elements: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(elements))
        self.gradient = torch.full((elements,), 0.5, dtype=torch.bfloat16)

    def forward(self) -> Tensor:
        return cast(Tensor, Inject.apply(self.weight, self))


class Inject(torch.autograd.Function):
    """Gives away a module's gradient, so that autograd need not copy it."""

    @staticmethod
    def forward(ctx: SimpleNamespace, weight: Tensor, module: Weights) -> Tensor:
        ctx.module = module
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: SimpleNamespace, *_: Tensor) -> tuple[Tensor, None]:
        return ctx.module.gradient.detach(), None


def mixed_step(elements: int) -> float:
    """FSDP2 gathers bf16 weights once, reduces in bf16, and updates its shard in float."""
    model = Weights(elements)
    fully_shard(
        model,
        mesh=init_device_mesh("cpu", (RANKS,)),
        mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16),
        reshard_after_forward=False,
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def work() -> None:
        model().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return median_seconds(lambda: None, work)


def muon(width: int) -> float:
    """The step of bench/optimizers.cpp. As under DDP, each rank updates every matrix."""
    tensors = [torch.zeros(width, width) for _ in range(16)]
    gradients = torch.empty(16, width, width)
    for tensor, gradient in zip(tensors, gradients, strict=True):
        tensor.grad = gradient
    optimizer = torch.optim.Muon(tensors)
    noise = torch.randn(width, width)

    def work() -> None:
        dist.all_reduce(gradients)
        torch.nn.utils.clip_grad_norm_(tensors, 1.0, foreach=True)
        optimizer.step()  # type: ignore[no-untyped-call]
        gradients.zero_()

    # PyTorch names bfloat16 for its iteration, which is very slow on a CPU without that type.
    with mock.patch.object(torch, "bfloat16", torch.float32):
        return median_seconds(lambda: gradients.copy_(noise), work, trials=5)


def mlp(rows: int) -> float:
    """The step of bench/libtorch_mlp.cpp."""
    layers = (part for _ in range(8) for part in (torch.nn.Linear(1024, 1024), torch.nn.ReLU()))
    model = torch.nn.Sequential(*layers)
    inputs, targets = torch.randn(2, rows, 1024)
    replica = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def work() -> None:
        optimizer.zero_grad()
        ((replica(inputs) - targets).square().sum() / rows).backward()
        optimizer.step()

    return median_seconds(lambda: None, work)


def save(elements: int) -> float:
    """Rank 0 saves the model and AdamW's state, as is usual under DDP."""
    tensors = [torch.zeros(elements // 16) for _ in range(16)]
    for tensor in tensors:
        tensor.grad = torch.full_like(tensor, 0.5)
    optimizer = torch.optim.AdamW(tensors, fused=True)
    optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "checkpoint.pt"

        def clear() -> None:
            path.unlink(missing_ok=True)
            os.sync()

        def work() -> None:
            if dist.get_rank() == 0:
                torch.save({"model": tensors, "optimizer": optimizer.state_dict()}, path)
                with path.open("rb") as file:
                    os.fsync(file.fileno())

        return median_seconds(clear, work, trials=5)


def validation_loss(model: reference.Gpt, held_out: Tensor) -> float:
    total = 0.0
    windows = torch.split(held_out[:-1], 64), torch.split(held_out[1:], 64)
    with torch.no_grad():
        for inputs, targets in zip(*windows, strict=True):
            total += model(inputs[None], targets[None]).item() * len(inputs)
    return total / (len(held_out) - 1)


def gpt(steps: int, file: Path) -> str:
    """The first step, in which it may compile, is not timed."""
    text = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8)
    alphabet, tokens = text.unique(return_inverse=True)  # type: ignore[no-untyped-call]
    split = len(tokens) * 9 // 10
    windows = tokens[:split].unfold(0, 65, 1)

    torch.manual_seed(dist.get_rank())
    model = reference.Gpt(len(alphabet))
    replica = torch.nn.parallel.DistributedDataParallel(
        as_asked(model), gradient_as_bucket_view=True
    )
    optimizer = reference.optimizer(model, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: reference.rate_factor(done, steps)
    )
    ends = []
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (12 // RANKS,))]
        optimizer.zero_grad()
        replica(batch[:, :-1], batch[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        ends.append(time.perf_counter())
    rate = (steps - 1) * 12 * 64 / (ends[-1] - ends[0])
    return f"{rate:.0f} tokens/s\nvalidation loss {validation_loss(model, tokens[split:]):.4f}"


def run_rank(rank: int, meeting: str, work: str, *arguments: str) -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    results: list[object]
    if work == "gpt":
        results = [gpt(int(arguments[0]), Path(arguments[1]))]
    else:
        works = [all_reduce, step, mixed_step, muon, mlp, save]
        measure = {function.__name__: function for function in works}[work]
        results = [measure(int(size)) for size in arguments]
    if rank == 0:
        print(*results, sep="\n")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    words = [word for word in sys.argv[1:] if word != "--compile"]
    with tempfile.TemporaryDirectory() as folder:
        start_processes(  # type: ignore[no-untyped-call]
            run_rank, (f"file://{folder}/meeting", *words), RANKS, start_method="fork"
        )
