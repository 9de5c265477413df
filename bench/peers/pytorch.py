"""PyTorch's side of bench/compare, on two ranks with Gloo.

`WORK [ELEMENTS]` prints the seconds that WORK takes. `gpt FILE STEPS` trains as the example does.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import start_processes

from examples.gpt import reference

RANKS = 2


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
    return median_seconds(lambda: data.fill_(1), lambda: dist.all_reduce(data))


def step(elements: int, *, reduce: bool) -> float:
    """The gradients are views of one array, as DDP's bucket views are."""
    flat = torch.zeros(elements)
    tensors = [torch.zeros(elements // 16) for _ in range(16)]
    for tensor, view in zip(tensors, flat.chunk(16), strict=True):
        tensor.grad = view
    optimizer = torch.optim.AdamW(tensors, fused=True)

    def work() -> None:
        if reduce:
            dist.all_reduce(flat)  # DDP also divides, which is left out here in PyTorch's favour.
        torch.nn.utils.clip_grad_norm_(tensors, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return median_seconds(lambda: flat.fill_(0.5), work)


def mlp() -> float:
    """The step of bench/libtorch_mlp.cpp."""
    layers = (part for _ in range(8) for part in (torch.nn.Linear(1024, 1024), torch.nn.ReLU()))
    model = torch.nn.Sequential(*layers)
    inputs, targets = torch.randn(2, 32, 1024)
    replica = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def work() -> None:
        optimizer.zero_grad()
        ((replica(inputs) - targets).square().sum() / 32).backward()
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


def gpt(file: Path, steps: int) -> str:
    text = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8)
    alphabet, tokens = text.unique(return_inverse=True)  # type: ignore[no-untyped-call]
    split = len(tokens) * 9 // 10
    windows = tokens[:split].unfold(0, 65, 1)

    torch.manual_seed(dist.get_rank())
    model = reference.Gpt(len(alphabet))
    replica = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = reference.optimizer(model, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: reference.rate_factor(done, steps)
    )
    start = time.perf_counter()
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (12 // RANKS,))]
        optimizer.zero_grad()
        replica(batch[:, :-1], batch[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
    rate = steps * 12 * 64 / (time.perf_counter() - start)
    return f"{rate:.0f} tokens/s\nvalidation loss {validation_loss(model, tokens[split:]):.4f}"


def run_rank(rank: int, meeting: str, work: str, *arguments: str) -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    result: float | str
    if work == "gpt":
        result = gpt(Path(arguments[0]), int(arguments[1]))
    elif work == "all_reduce":
        result = all_reduce(int(arguments[0]))
    elif work == "mlp":
        result = mlp()
    elif work == "save":
        result = save(int(arguments[0]))
    else:
        result = step(int(arguments[0]), reduce=work == "step")
    if rank == 0:
        print(result)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        start_processes(  # type: ignore[no-untyped-call]
            run_rank, (f"file://{folder}/meeting", *sys.argv[1:]), RANKS, start_method="fork"
        )
