"""Fine-tunes SmolLM2-135M on two CPU ranks, beside transformers under PyTorch DDP."""

import statistics
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from bench.llama_runs import example, host_bytes, peer, train
from bench.runs import output_of, print_spreads

TOKENS_A_RANK = 256
STEPS = 10
# PyTorch is fastest with huge pages and with a malloc that keeps what is freed, as the example's.
TUNED = ["env", "THP_MEM_ALLOC_ENABLE=1", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**40}"]


def report(text: Path, repeats: int) -> None:
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M")
    ours = example("bazel-bin/examples/llama/train")
    peers = {"eager": [*TUNED, *peer()], "torch.compile": [*TUNED, *peer(), "--compile"]}
    with tempfile.TemporaryDirectory() as folder:
        tokens = f"{folder}/tokens.npy"
        output_of([sys.executable, "examples/llama/make_tokens.py", model, str(text), tokens])
        flags = {"init": model, "tokens": tokens, "context": TOKENS_A_RANK, "steps": STEPS}
        flags |= {"ranks": 2, "batch": 2}

        def take_turn() -> dict[str, float]:
            run = train(ours, None, **flags)
            own = statistics.median(
                1 - step["seconds/compute"] / step["seconds/step"] for step in run.steps
            )
            figures = {
                "ddp, tokens/s": 2 * TOKENS_A_RANK / run.seconds(),
                "Its step outside the closure, %": 100 * own,
            }
            for name, command in peers.items():
                seconds = train(command, None, **flags).seconds()
                figures[f"PyTorch DDP, {name}, tokens/s"] = 2 * TOKENS_A_RANK / seconds
                figures[f"ddp / {name}"] = seconds / run.seconds()
            return figures

        print()
        print_spreads("SmolLM2-135M", [take_turn() for _ in range(repeats)], digits=2)
        # PyTorch needs the least memory with its default malloc.
        peaks = [train(command, host_bytes, **flags).peak_bytes / 1e9 for command in (ours, peer())]
        print(
            f"\nBoth ranks together peak at {peaks[0]:.2f} GB, and PyTorch's at {peaks[1]:.2f} GB."
        )
