"""Trains transformers' Llama under DDP, FSDP2, or PyTorch's tensor or pipeline parallelism.

It takes the Llama example's flags, trains as that does with --no-shuffle, and writes the loss and
the time of each step as it does. Only --schedule differs: it takes PyTorch's names.
"""

import argparse
import json
import os
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.multiprocessing.spawn import start_processes

from bench.peers.llama_pipeline import Pipeline
from examples.gpt import reference


def split_layers(model: transformers.LlamaForCausalLM, device: torch.device, ranks: int) -> None:
    """Splits the same tensors as the example does. The logits stay split, for `loss_parallel`."""
    plan: dict[str, ParallelStyle] = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    for name in "self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up":
        plan[f"model.layers.*.{name}_proj"] = ColwiseParallel()
    for name in "self_attn.o", "mlp.down":
        plan[f"model.layers.*.{name}_proj"] = RowwiseParallel()
    mesh = init_device_mesh(device.type, (ranks,))
    parallelize_module(model, mesh, plan)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight


def clip(model: torch.nn.Module) -> None:
    """PyTorch's fused calls take either split tensors or plain ones, so each kind has its own."""
    kinds = [
        [tensor for tensor in model.parameters() if isinstance(tensor, DTensor) == is_split]
        for is_split in (False, True)
    ]
    if not all(kinds):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        return
    plain, split = (
        torch.nn.utils.get_total_norm([t.grad for t in kind if t.grad is not None], foreach=True)
        for kind in kinds
    )
    norm = torch.hypot(plain, cast(DTensor, split).full_tensor())
    for kind in kinds:
        torch.nn.utils.clip_grads_with_norm_(kind, 1.0, norm, foreach=True)


def train(rank: int, flags: argparse.Namespace, device: torch.device) -> list[dict[str, float]]:
    tokens = torch.from_numpy(np.load(flags.tokens).astype(np.int64))
    windows = tokens.unfold(0, flags.context + 1, flags.context)
    replicas = flags.ranks // (flags.tensor * flags.pipeline)
    if flags.steps * flags.batch > len(windows) * 9 // 10 or flags.batch % replicas != 0:
        raise ValueError("the steps must fit in one epoch, and the ranks must divide the batch")

    loaded = transformers.LlamaForCausalLM.from_pretrained(flags.init, dtype=torch.float32)
    model = cast(torch.nn.Module, loaded).to(device).train()

    replica = model
    pipeline = None
    if flags.pipeline > 1:
        if flags.pipeline != flags.ranks or flags.compile or flags.autocast:
            raise ValueError("a pipeline must have all ranks, and no --compile or --autocast")
        pipeline = Pipeline(loaded, flags, device)
        model = pipeline.stages
    elif flags.tensor > 1:
        if replicas != 1:
            raise ValueError("a split model must have all ranks in one tensor group")
        split_layers(loaded, device, flags.ranks)
    elif flags.sharding == "zero3":
        mesh = init_device_mesh(device.type, (flags.ranks,))
        for part in *loaded.model.layers, model:
            fully_shard(part, mesh=mesh)
    else:
        replica = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = reference.optimizer(model, fused=True, lr=flags.lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: reference.rate_factor(done, flags.steps)
    )
    if flags.compile:
        model.compile()

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=flags.autocast):
            logits = replica(batch[:, :-1], use_cache=False).logits.float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def compute_gradients(batch: torch.Tensor) -> torch.Tensor:
        """Leaves the gradients clipped, and returns this rank's loss."""
        if pipeline:
            return pipeline.compute_gradients(batch.to(device))
        with loss_parallel() if flags.tensor > 1 else nullcontext():
            loss = loss_of(batch.chunk(replicas)[rank // flags.tensor].to(device))
            loss.backward()  # type: ignore[no-untyped-call]
        clip(model)
        return loss.detach()

    steps = []
    for batch in windows[: flags.steps * flags.batch].split(flags.batch):  # type: ignore[no-untyped-call]
        start = time.perf_counter()
        optimizer.zero_grad()
        total = compute_gradients(batch)
        optimizer.step()
        schedule.step()
        dist.all_reduce(total := total.full_tensor() if isinstance(total, DTensor) else total)
        # Reading the loss waits for a GPU's work, so it comes before the clock.
        mean = total.item() / (replicas * flags.tensor)
        steps.append({"loss": mean, "seconds/step": time.perf_counter() - start})
    return steps


def run_rank(rank: int, flags: argparse.Namespace, meeting: str) -> None:
    cores = sorted(os.sched_getaffinity(0))
    torch.set_num_threads(flags.threads or max(1, len(cores) // flags.ranks))
    device = torch.device("cpu")
    if flags.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    backend = "nccl" if flags.device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=meeting, rank=rank, world_size=flags.ranks)
    steps = train(rank, flags, device)
    if rank == 0:
        flags.metrics.write_text("".join(json.dumps(step) + "\n" for step in steps))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "init", "tokens", "metrics":
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in "context", "batch", "steps", "ranks":
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--tensor", type=int, default=1)
    parser.add_argument("--pipeline", type=int, default=1)
    parser.add_argument("--schedule", default="1F1B")
    parser.add_argument("--micro-batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--sharding", choices=["replicated", "zero3"], default="replicated")
    parser.add_argument("--autocast", action="store_true", help="multiplies in bf16")
    parser.add_argument("--compile", action="store_true", help="uses torch.compile")
    flags = parser.parse_args()

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    # Importing transformers can start CUDA, which would then be of no use after a fork.
    method = "spawn" if flags.device == "cuda" else "fork"
    with tempfile.TemporaryDirectory() as folder:
        start_processes(  # type: ignore[no-untyped-call]
            run_rank, (flags, f"file://{folder}/meeting"), flags.ranks, start_method=method
        )


if __name__ == "__main__":
    main()
