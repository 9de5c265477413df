"""Writes the expected values in this folder with PyTorch.

From the project's root: python -m tests.reference.generate
"""

from pathlib import Path

import torch
from safetensors.torch import save_file

from examples.gpt import reference


def noise(stream, count, dtype=torch.float32):
    """The same numbers as `noise` in tests/support/noise.hpp."""
    values = []
    for index in range(count):
        x = (stream * 0x9E3779B1 + index * 0x85EBCA6B + 1) % 2**32
        x = (x ^ (x >> 15)) * 0x2C1B3C6D % 2**32
        x = (x ^ (x >> 12)) * 0x297A2D39 % 2**32
        values.append((x >> 16) / 32768 - 1)
    return torch.tensor(values, dtype=dtype)


def write(name, rows):
    with Path(__file__).with_name(name).open("w") as file:
        file.write(f"# Made by generate.py with PyTorch {torch.__version__.split('+')[0]}.\n")
        for key, values, digits in rows:
            file.write(" ".join([key, *(f"{value:.{digits}g}" for value in values)]) + "\n")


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
}


def optimizer_rows():
    """Eight steps on three tensors: a plain one, one without decay and one at a lower rate."""
    for name, (kind, options) in OPTIMIZERS.items():
        for clip_name, max_norm in [("unclipped", float("inf")), ("clipped", 3.0)]:
            tensors = [noise(i, size, torch.float64) for i, size in enumerate([19, 3, 5])]
            groups = [{"params": [tensor]} for tensor in tensors]
            groups[1]["weight_decay"] = 0.0
            optimizer = kind(groups, **options)
            optimizer.param_groups[2]["lr"] *= 0.25
            norms = []
            for step in range(8):
                for i, tensor in enumerate(tensors):
                    tensor.grad = noise(10 * (step + 1) + i, len(tensor), torch.float64)
                norms.append(torch.nn.utils.clip_grad_norm_(tensors, max_norm).item())
                optimizer.step()
            yield f"{name}.{clip_name}.norms", norms, 17
            yield f"{name}.{clip_name}.values", torch.cat(tensors).tolist(), 17


def noisy_gpt(sizes, spread):
    """In float64, so that the expected values carry no rounding error of their own."""
    model = reference.Gpt(*sizes).double()
    for stream, (name, tensor) in enumerate(model.named_parameters()):
        centre = 1 if "ln_" in name and name.endswith("weight") else 0
        tensor.data = centre + spread * noise(stream, tensor.numel()).double().view(tensor.shape)
    return model


def noisy_batch(step, sequences, length, vocabulary):
    """Tokens from the lower half of the vocabulary only, so that there is something to learn."""
    tokens = ((noise(1000 + step, sequences * (length + 1)) + 1) * vocabulary / 4).long()
    tokens = tokens.view(sequences, length + 1)
    return tokens[:, :-1], tokens[:, 1:]


def gpt_rows():
    tiny = noisy_gpt((11, 8, 2, 2, 8), 0.5)
    loss = tiny(*noisy_batch(0, 3, 7, 11))
    loss.backward()
    yield "tiny.loss", [loss.item()], 9
    for name, tensor in tiny.named_parameters():
        yield f"tiny.{name}", tensor.grad.flatten().tolist(), 7

    model = noisy_gpt((65, 64, 4, 4, 128), 1 / 32)
    optimizer = reference.optimizer(model, fused=False)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: reference.rate_factor(i, 40))
    losses, norms = [], []
    for step in range(10):
        optimizer.zero_grad()
        loss = model(*noisy_batch(step, 4, 64, 65))
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        schedule.step()
    yield "small.losses", losses, 9
    yield "small.norms", norms, 9


def weights():
    """For tests/checkpoint/weights_test.cpp: a file from the format's own library."""
    return {
        "net.w": noise(1, 6).reshape(2, 3),
        "net.b": noise(2, 3).to(torch.bfloat16).reshape(1, 3),
        "net.head": noise(3, 4).to(torch.float16).reshape(2, 2),
        "net.gain": noise(4, 1, torch.float64).reshape(()),
        "net.mask": torch.tensor([True, False, True]),
        "net.count": torch.tensor(2**40 + 1),
        "other.狐": torch.zeros(2, dtype=torch.float8_e4m3fn),
    }


if __name__ == "__main__":
    write("optimizers.txt", optimizer_rows())
    write("gpt.txt", gpt_rows())
    save_file(weights(), Path(__file__).with_name("weights.safetensors"), {"note": 'a "b"\n'})
