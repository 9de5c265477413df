"""Writes the expected values in this folder with PyTorch.

From the project's root: python -m tests.reference.generate
"""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from examples.gpt import reference
from tests.reference.conv_net import conv_net_rows
from tests.reference.groups import group_rows
from tests.reference.libtorch import libtorch_rows
from tests.reference.noise import noise
from tests.reference.optimizers import optimizer_rows


def write(name, rows):
    with Path(__file__).with_name(name).open("w") as file:
        file.write(f"# Made by generate.py with PyTorch {torch.__version__.split('+')[0]}.\n")
        for key, values, digits in rows:
            file.write(" ".join([key, *(f"{value:.{digits}g}" for value in values)]) + "\n")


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


def write_tokens():
    """For tests/data/token_dataset_test.cpp: a file of each version of the .npy format."""
    arrays = [
        np.array([[1, 2, 3], [4, 5, 128_000]], "<i8"),
        np.array([7, 65_535], ">u2"),
        np.array([9, 2**31 - 1], "<u4"),
    ]
    for version, array in enumerate(arrays, 1):
        with Path(__file__).with_name(f"tokens_{version}.npy").open("wb") as file:
            np.lib.format.write_array(file, array, (version, 0))


if __name__ == "__main__":
    write("optimizers.txt", [*optimizer_rows(), *group_rows()])
    write("gpt.txt", gpt_rows())
    write("conv_net.txt", conv_net_rows())
    write("libtorch.txt", libtorch_rows())
    save_file(weights(), Path(__file__).with_name("weights.safetensors"), {"note": 'a "b"\n'})
    write_tokens()
