"""Runs of 20 steps with several optimizers, frozen tensors, an average and Muon."""

from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.reference.noise import noise
from tests.reference.optimizers import Lamb

Row = tuple[str, list[float], int]
MUON_SHAPES = [(6, 20), (24, 7), (2, 5, 4), (3, 2, 2, 2), (7,)]


def run(
    name: str,
    tensors: Sequence[torch.Tensor],
    step: Callable[[], object],
    is_frozen: Callable[[int, int], bool] = lambda _step, _tensor: False,
) -> Iterator[Row]:
    norms = []
    for number in range(20):
        for i, tensor in enumerate(tensors):
            gradient = noise(10 * (number + 1) + i, tensor.numel(), torch.float64)
            tensor.grad = None if is_frozen(number, i) else gradient.view(tensor.shape)
        norms.append(torch.nn.utils.clip_grad_norm_(tensors, 3.0).item())
        step()
    yield f"{name}.norms", norms, 17
    yield f"{name}.values", torch.cat([tensor.flatten() for tensor in tensors]).tolist(), 17


def mixed_rows() -> Iterator[Row]:
    tensors = [noise(i, size, torch.float64) for i, size in enumerate([19, 3, 5, 40])]
    optimizers = [
        torch.optim.AdamW(
            [
                {"params": [tensors[0]], "lr": 0.03, "betas": (0.8, 0.999)},
                {"params": [tensors[2]], "lr": 0.01, "weight_decay": 0.0},
            ]
        ),
        torch.optim.SGD([tensors[1]], lr=0.02, momentum=0.9),
        Lamb([tensors[3]], lr=0.05, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.2),
    ]
    model = torch.nn.ParameterList(torch.nn.Parameter(tensor, False) for tensor in tensors)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))

    def step() -> None:
        for optimizer in optimizers:
            optimizer.step()
        average.update_parameters(model)

    yield from run(
        "groups", tensors, step, lambda n, i: (i >= 2 and n < 5) or (i == 0 and 8 <= n < 12)
    )
    yield "groups.average", torch.cat(list(average.parameters())).tolist(), 17


def muon_rows(name: str, **options: object) -> Iterator[Row]:
    """PyTorch's Muon takes only matrices, so it gets views of the stack and the convolution."""
    tensors = [
        noise(i, torch.Size(shape).numel(), torch.float64).view(shape)
        for i, shape in enumerate(MUON_SHAPES)
    ]

    def as_matrices(arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [arrays[0], arrays[1], *arrays[2], arrays[3].flatten(1)]

    matrices = as_matrices(tensors)
    muon = torch.optim.Muon(matrices, **options)  # type: ignore[arg-type]
    adamw = torch.optim.AdamW([tensors[4]], lr=0.01)

    def step() -> None:
        gradients = [tensor.grad for tensor in tensors if tensor.grad is not None]
        for matrix, gradient in zip(matrices, as_matrices(gradients), strict=True):
            matrix.grad = gradient
        # PyTorch names this type for its iteration.
        with mock.patch.object(torch, "bfloat16", torch.float32):
            muon.step()
        adamw.step()

    yield from run(name, tensors, step)


def group_rows() -> Iterator[Row]:
    yield from mixed_rows()
    yield from muon_rows("muon", lr=0.02)
    yield from muon_rows(
        "muon_options",
        lr=0.02,
        weight_decay=0.5,
        momentum=0.7,
        nesterov=False,
        ns_coefficients=(3.0, -3.2, 1.2),
        ns_steps=3,
        adjust_lr_fn="match_rms_adamw",
    )
    yield from muon_rows("muon_spectral", adjust_lr_fn="spectral_unclamped")
