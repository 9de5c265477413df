"""Splits transformers' Llama into the stages of `torch.distributed.pipelining`."""

import argparse
from typing import Any, cast

import torch
import torch.distributed as dist
import transformers
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleSingle, get_schedule_class


def stages_of_layers(model: transformers.LlamaForCausalLM, stages: int) -> list[int]:
    """Balances the stages as examples/common/stages.hpp does."""
    layers = len(model.model.layers)
    table = model.lm_head.weight.numel()
    head = table / (model.model.num_parameters() - table) * layers
    return [min(stages - 1, int((i + 0.5) / (layers + head) * stages)) for i in range(layers)]


class Stage(torch.nn.Module):
    def __init__(self, model: transformers.LlamaForCausalLM, index: int, stages: int) -> None:
        super().__init__()
        decoder = model.model
        places = zip(decoder.layers, stages_of_layers(model, stages), strict=True)
        self.embed = decoder.embed_tokens if index == 0 else torch.nn.Identity()
        self.rotary = decoder.rotary_emb
        self.layers = torch.nn.ModuleList(layer for layer, stage in places if stage == index)
        self.head = torch.nn.Sequential(*([decoder.norm, model.lm_head] * (index == stages - 1)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embed(x)
        angles = self.rotary(x, torch.arange(x.size(1), device=x.device).unsqueeze(0))
        for layer in self.layers:
            x = layer(x, position_embeddings=angles)
        return cast(torch.Tensor, self.head(x))


class Pipeline:
    """Has one stage on each rank, or two if the schedule interleaves them."""

    def __init__(
        self, model: transformers.LlamaForCausalLM, flags: argparse.Namespace, device: torch.device
    ) -> None:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        schedule: Any = get_schedule_class(flags.schedule)
        is_single = issubclass(schedule, PipelineScheduleSingle)
        # This has the rank of each stage.
        owners = list(range(ranks))
        if not is_single:
            owners += owners[::-1] if flags.schedule == "ZBVZeroBubble" else owners
        own = {i: Stage(model, i, len(owners)) for i, owner in enumerate(owners) if owner == rank}
        self.stages = torch.nn.ModuleList(own.values())
        self.is_first, self.is_last = rank == 0, rank == owners[-1]

        # As in the example, a sparse gradient saves each micro-batch a pass over the whole table.
        model.model.embed_tokens.sparse = device.type == "cpu"
        self.table = model.model.embed_tokens.weight
        is_table_shared = model.config.tie_word_embeddings and owners[-1] != 0
        self.table_group = dist.new_group([0, owners[-1]]) if is_table_shared else None

        def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            total = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), targets.flatten(), reduction="sum"
            )
            return total / int(flags.batch * flags.context)

        stages = [PipelineStage(stage, i, len(owners), device) for i, stage in own.items()]
        self.schedule = schedule(
            stages[0] if is_single else stages,
            flags.batch // flags.micro_batch,
            loss_fn=loss_of,
            scale_grads=False,
        )

    def compute_gradients(self, batch: torch.Tensor) -> torch.Tensor:
        """Leaves the gradients clipped. Returns the mean loss, or 0 without the last stage."""
        if self.is_first:
            # The sparse gradients are added to this dense one, which the fused AdamW needs.
            self.table.grad = torch.zeros_like(self.table)
        losses: list[torch.Tensor] = []
        self.schedule.step(
            *([batch[:, :-1].contiguous()] if self.is_first else []),
            target=batch[:, 1:] if self.is_last else None,
            losses=losses,
            return_outputs=False,
        )
        if isinstance(self.table_group, dist.ProcessGroup):
            dist.all_reduce(self.table.grad, group=self.table_group)

        # The norm counts a tied table once, on the first rank.
        tensors = list(self.stages.parameters())
        counted = (t for t in tensors if self.is_first or t is not self.table)
        gradients = [t.grad for t in counted if t.grad is not None]
        square = torch.nn.utils.get_total_norm(gradients, foreach=True).square()
        dist.all_reduce(square)
        torch.nn.utils.clip_grads_with_norm_(tensors, 1.0, square.sqrt(), foreach=True)
        return sum((loss.detach() for loss in losses), torch.zeros_like(square))
