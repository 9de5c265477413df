"""Compares the TorchScript example on two ranks with one process of PyTorch.

tools/llama_check runs this, and names the program in TORCHSCRIPT.
"""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.jit._script import script  # PyTorch 2.16 no longer exports it from torch.jit.


def striped_images(side):
    """Noisy images whose stripes are horizontal or vertical."""
    labels = torch.arange(32) % 2
    stripes = (torch.arange(side) // 4 % 2).float().expand(side, side)
    images = nn.Module()
    images.register_buffer("labels", labels)
    pixels = torch.stack([stripes, stripes.T])[labels, None] + torch.randn(32, 3, side, side)
    images.register_buffer("pixels", pixels)
    return images


def reference_losses(backbone, images):
    width = backbone(images.pixels[:1]).size(1)
    head = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, 2))
    for tensor in head[1].parameters():
        nn.init.zeros_(tensor)
    parameters = [*head.parameters(), *backbone.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.01, momentum=0.9)
    # libtorch's StepLR lowers the rate one step later than Python's.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: 0.5 ** (max(i - 1, 0) // 5))
    for step in range(10):
        batch = slice(step % 4 * 8, step % 4 * 8 + 8)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(
            head(backbone(images.pixels[batch])), images.labels[batch]
        )
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        yield loss.item()


class Case(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def check_fine_tuning(self, backbone, side, tolerance):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        images = striped_images(side)
        script(backbone).save(folder / "backbone.pt")
        script(images).save(folder / "images.pt")
        words = [folder / "backbone.pt", folder / "images.pt", "--checkpoint", folder / "run"]
        output = subprocess.run(
            [os.environ["TORCHSCRIPT"], *words], check=True, stdout=subprocess.PIPE
        )
        ours = torch.tensor([*map(float, output.stdout.split())])
        first_name, first = next(backbone.named_parameters())
        before = first.detach().clone()

        theirs = torch.tensor([*reference_losses(backbone.eval(), images)])
        difference = (ours - theirs).abs().max()
        print(f"\nfrom {ours[0]:.3f} to {ours[-1]:.3f}, within {difference:.1e}", file=sys.stderr)
        self.assertLess(difference, tolerance)
        self.assertLess(ours[-1], ours[0] - 0.02)
        saved = load_file(folder / "run/model.safetensors")[f"backbone.{first_name}"]
        self.assertLess((saved - first).norm(), 0.1 * (before - first).norm())


class Tiny(Case):
    def test_a_small_backbone_follows_pytorch(self):
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten()
        self.check_fine_tuning(nn.Sequential(*layers), 8, 1e-5)


class Published(Case):
    def test_resnet18_follows_pytorch(self):
        import timm

        resnet = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0)
        self.check_fine_tuning(resnet, 96, 2e-3)


if __name__ == "__main__":
    unittest.main()
