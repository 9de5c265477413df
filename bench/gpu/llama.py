"""`python -m bench.gpu.llama PROGRAM` runs the Llama example beside eager PyTorch DDP on the GPUs.

It needs no network: the model has SmolLM2-135M's sizes and random weights, and the tokens are the
bytes of this project's headers.
"""

import importlib.util
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.gpu.verdicts import Verdicts
from bench.llama_runs import example, largest_difference, peer, train

SMOLLM2_SIZES = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def write_inputs(folder: Path, sizes: dict[str, Any]) -> dict[str, Any]:
    """Saves a random model and some tokens, and returns the flags that name the files."""
    import transformers

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.save_pretrained(folder / "model")
    text = b"".join(header.read_bytes() for header in sorted(Path("include").rglob("*.hpp")))
    np.save(folder / "tokens.npy", np.tile(np.frombuffer(text, dtype=np.uint8), 4))
    return {"init": folder / "model", "tokens": folder / "tokens.npy"}


def gpu_probe() -> Callable[[int], int]:
    """Counts all that a run takes on the first GPU: its context, NCCL's buffers and caches too."""
    free_before = torch.cuda.mem_get_info(0)[0]
    return lambda _process: int(free_before - torch.cuda.mem_get_info(0)[0])


def check_losses(verdicts: Verdicts, program: str, flags: dict[str, Any]) -> None:
    theirs = train(peer(), **flags)
    for words, tolerance in [
        ([], 2e-3),
        (["--sharding=zero2", "--micro-batch=1"], 2e-3),
        (["--sharding=zero3", "--recompute"], 2e-3),
        (["--stages=2", "--schedule=zero-bubble"], 2e-3),
        (["--precision=bf16", "--sharding=zero1"], 0.1),
        (["--precision=bf16", "--autocast"], 0.1),
    ]:
        with verdicts.going_on_after_a_crash():
            difference = largest_difference(train([*example(program), *words], **flags), theirs)
            finding = f"the losses of {' '.join(words) or 'fp32'} are within {difference:.1e}"
            verdicts.check(difference < tolerance, f"{finding} of PyTorch's in fp32 ({tolerance})")


def check_cost(
    verdicts: Verdicts, program: str, flags: dict[str, Any], probe: Callable[[int], int]
) -> None:
    commands = example(program, autocast=True), peer(autocast=True)
    tokens = flags["batch"] * flags["context"]
    ours, theirs = (tokens / train(command, **flags).seconds() for command in commands)
    verdicts.check(ours >= theirs, f"{ours:.0f} tokens/s with autocast, and PyTorch {theirs:.0f}")
    short = flags | {"steps": 5}
    ours, theirs = (train(command, probe, **short).peak_bytes / 1e9 for command in commands)
    verdicts.check(0 < ours <= theirs, f"a peak of {ours:.2f} GB, and PyTorch {theirs:.2f} GB")


def main(program: str) -> None:
    verdicts = Verdicts()
    if importlib.util.find_spec("transformers") is None:
        verdicts.note("skipped", "the Llama, since python3 has no transformers")
        verdicts.finish()
    gpus = torch.cuda.device_count()
    print(f"{gpus} x {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        flags = write_inputs(Path(folder), SMOLLM2_SIZES)
        flags |= {"device": "cuda", "ranks": gpus, "steps": 20}
        with verdicts.going_on_after_a_crash():
            check_losses(verdicts, program, flags | {"context": 256, "batch": 2 * gpus})
        with verdicts.going_on_after_a_crash():
            check_cost(verdicts, program, flags | {"context": 1024, "batch": 8 * gpus}, gpu_probe())
    verdicts.finish()


if __name__ == "__main__":
    main(sys.argv[1])
