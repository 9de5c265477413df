"""Runs of PyTorch's optimizers, and of two that it lacks, written from their papers."""

import torch

from tests.reference.noise import noise


class FromPaper(torch.optim.Optimizer):
    def __init__(self, groups, **options):
        super().__init__(groups, options)

    def step(self):
        for group in self.param_groups:
            for tensor in group["params"]:
                if tensor.grad is not None:
                    tensor -= group["lr"] * self.direction(tensor, self.state[tensor], group)


class Lion(FromPaper):
    def direction(self, tensor, state, group):
        beta1, beta2 = group["betas"]
        average = state.get("m", 0)
        state["m"] = beta2 * average + (1 - beta2) * tensor.grad
        return (beta1 * average + (1 - beta1) * tensor.grad).sign() + group["weight_decay"] * tensor


class Lamb(FromPaper):
    def direction(self, tensor, state, group):
        beta1, beta2 = group["betas"]
        t = state["t"] = state.get("t", 0) + 1
        m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * tensor.grad
        v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * tensor.grad**2
        r = m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + group["eps"])
        r += group["weight_decay"] * tensor
        return r * tensor.norm() / r.norm()


OPTIMIZERS = {
    "adamw": (torch.optim.AdamW, {}),
    "adamw_options": (
        torch.optim.AdamW,
        {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.2},
    ),
    "adam": (torch.optim.Adam, {}),
    "adam_options": (
        torch.optim.Adam,
        {"lr": 0.1, "betas": (0.3, 0.9), "eps": 0.01, "weight_decay": 0.2},
    ),
    "sgd": (torch.optim.SGD, {}),
    "sgd_momentum": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.2}),
    "sgd_nesterov": (
        torch.optim.SGD,
        {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.2},
    ),
    "lion": (Lion, {"lr": 0.1, "betas": (0.9, 0.99), "weight_decay": 0.2}),
    "lamb": (Lamb, {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.2}),
}

# The tensors without a gradient, by step.
UNUSED = {0: [1], 1: [1, 2], 3: [0], 5: [1], 6: [0, 1, 2]}


def run(name, case, max_norm, unused):
    """Eight steps on three tensors: a plain one, one without decay and one at a lower rate."""
    kind, options = OPTIMIZERS[name]
    tensors = [noise(i, size, torch.float64) for i, size in enumerate([19, 3, 5])]
    groups = [{"params": [tensor]} for tensor in tensors]
    groups[1]["weight_decay"] = 0.0
    optimizer = kind(groups, **options)
    optimizer.param_groups[2]["lr"] *= 0.25
    norms = []
    for step in range(8):
        for i, tensor in enumerate(tensors):
            gradient = noise(10 * (step + 1) + i, len(tensor), torch.float64)
            tensor.grad = None if i in unused.get(step, []) else gradient
        norms.append(torch.nn.utils.clip_grad_norm_(tensors, max_norm).item())
        optimizer.step()
    yield f"{name}.{case}.norms", norms, 17
    yield f"{name}.{case}.values", torch.cat(tensors).tolist(), 17


def optimizer_rows():
    for name in OPTIMIZERS:
        yield from run(name, "unclipped", float("inf"), {})
        yield from run(name, "clipped", 3.0, {})
    for name in ["adamw_options", "lamb"]:
        yield from run(name, "unused", 3.0, UNUSED)
