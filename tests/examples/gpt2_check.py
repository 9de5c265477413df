"""GPT-2 goes from transformers into the example, is fine-tuned, and goes back.

tools/gpt2_check runs this.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoTokenizer, GPT2LMHeadModel

MODEL = "openai-community/gpt2"
CONTEXT = 128
ROWS = 4


def example_loss(program, folder, *flags):
    data = [f"--tokens={folder}/train.bin", f"--held-out={folder}/batch.bin"]
    command = [program, *data, f"--context={CONTEXT}", "--ranks=2", *flags]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(output, end="")
    return float(re.search(r"validation loss (\S+)", output)[1])


def reference_loss(model, tokens):
    inputs, targets = tokens[:-1].view(ROWS, CONTEXT), tokens[1:]
    with torch.no_grad():
        logits = model.eval()(inputs).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets).item()


def compare(what, ours, theirs):
    print(f"== {what}: ddp {ours:.4f}, transformers {theirs:.6f}")
    assert abs(ours - theirs) < 1e-3


def main(program, folder):
    text = "\n".join(page.read_text() for page in sorted(Path("docs").glob("*.md")))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    batch, rest = tokens[: ROWS * CONTEXT + 1], tokens[ROWS * CONTEXT + 1 :]
    batch.numpy().astype(np.uint16).tofile(folder / "batch.bin")
    rest.numpy().astype(np.uint16).tofile(folder / "train.bin")
    published = f"--init={hf_hub_download(MODEL, 'model.safetensors')}"

    before = example_loss(program, folder, published, "--steps=0")
    compare("published", before, reference_loss(GPT2LMHeadModel.from_pretrained(MODEL), batch))

    exported = folder / "tuned/model.safetensors"
    recipe = ["--steps=8", "--batch=4", "--lr=1e-4", "--sharding=zero1"]
    outputs = [f"--export={exported}", f"--checkpoint={folder}/run"]
    after = example_loss(program, folder, published, *recipe, *outputs)
    assert after < before - 0.05
    shutil.copy(hf_hub_download(MODEL, "config.json"), exported.parent)
    tuned, report = GPT2LMHeadModel.from_pretrained(exported.parent, output_loading_info=True)
    assert not any(report.values()), report
    compare("fine-tuned", after, reference_loss(tuned, batch))

    tuned.save_pretrained(folder / "saved")
    again = example_loss(program, folder, f"--init={folder}/saved/model.safetensors", "--steps=0")
    compare("saved by transformers", again, reference_loss(tuned, batch))

    checkpoint = folder / "run/step-000000008"
    weights = load_file(checkpoint / "model.safetensors")
    state = load_file(checkpoint / "optimizer.safetensors")
    for name, tensor in tuned.transformer.named_parameters():
        assert torch.equal(weights[name], tensor)
        assert state[f"{name}.exp_avg"].shape == tensor.shape
    assert state["trainer.steps"].item() == 8
    assert load_file(checkpoint / "extras.safetensors")["0.sampler.position"].item() == 32
    print("== Python reads the checkpoint")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
