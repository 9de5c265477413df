"""Fine-tunes SmolLM2-135M on two CPU ranks, beside transformers under each of PyTorch's layouts."""

import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

from bench.llama_runs import Run, example, host_bytes, largest_difference, peer, train
from bench.runs import TUNED, output_of, print_spreads

TOKENS_A_RANK = 256
STEPS = 10
PROGRAM = example("bazel-bin/examples/llama/train")
# These have the flags of each schedule for a pipeline of two ranks.
OUR_SCHEDULES = {
    "ddp, 1F1B": ["--schedule=1f1b"],
    "ddp, zero bubble": ["--schedule=zero-bubble"],
    "ddp, zero bubble with 4 stages": ["--schedule=zero-bubble", "--stages=4"],
}
PEER_SCHEDULES = {
    f"PyTorch, {name}": [f"--schedule={name}"]
    for name in ("GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble")
}


Flags = dict[str, Any]


@contextmanager
def smollm2_on(text: Path) -> Iterator[Flags]:
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M")
    with tempfile.TemporaryDirectory() as folder:
        tokens = f"{folder}/tokens.npy"
        output_of([sys.executable, "examples/llama/make_tokens.py", model, str(text), tokens])
        flags = {"init": model, "tokens": tokens, "context": TOKENS_A_RANK, "steps": STEPS}
        yield flags | {"ranks": 2, "batch": 2}


def compare(peers: dict[str, list[str]], flags: Flags, repeats: int) -> None:
    """`peers` has the further words of each peer's command."""

    def take_turn() -> dict[str, float]:
        run = train(PROGRAM, None, **flags)
        own = statistics.median(
            1 - step["seconds/compute"] / step["seconds/step"] for step in run.steps
        )
        figures = {
            "ddp, tokens/s": 2 * TOKENS_A_RANK / run.seconds(),
            "Its step outside the closure, %": 100 * own,
        }
        for name, words in peers.items():
            seconds = train([*TUNED, *peer(), *words], None, **flags).seconds()
            figures[f"{name}, tokens/s"] = 2 * TOKENS_A_RANK / seconds
            figures[f"ddp / {name}"] = seconds / run.seconds()
        return figures

    print()
    print_spreads("SmolLM2-135M", [take_turn() for _ in range(repeats)], digits=2)
    # PyTorch needs the least memory with its default malloc.
    short = flags | {"steps": 4}
    peaks = [train(command, host_bytes, **short).peak_bytes / 1e9 for command in (PROGRAM, peer())]
    print(f"\nBoth ranks together peak at {peaks[0]:.2f} GB, and PyTorch's at {peaks[1]:.2f} GB.")


def report(text: Path, repeats: int) -> None:
    with smollm2_on(text) as flags:
        compare({"PyTorch DDP": [], "The same with torch.compile": ["--compile"]}, flags, repeats)


def report_zero3(text: Path, repeats: int) -> None:
    with smollm2_on(text) as flags:
        flags["sharding"] = "zero3"
        compare({"FSDP2": []}, flags, repeats)
        run = train([*PROGRAM, "--recompute"], host_bytes, **flags | {"steps": 4})
        print(f"With --recompute they peak at {run.peak_bytes / 1e9:.2f} GB.")

        # So short a context needs next to no activations.
        four = flags | {"ranks": 4, "batch": 4, "context": 4, "steps": 3}
        run = train(PROGRAM, host_bytes, **four)
        line = next(line for line in run.output.splitlines() if "of state" in line)
        print(f"On four ranks, {line}. It peaks at {run.peak_bytes / 4e6:.0f} MB in all.")


def report_tensor(text: Path, repeats: int) -> None:
    with smollm2_on(text) as flags, tempfile.TemporaryDirectory() as folder:
        # PyTorch cannot split SmolLM2's three key heads over two ranks, so this Llama has four.
        config = transformers.LlamaConfig.from_pretrained(
            flags["init"], num_attention_heads=8, num_key_value_heads=4, head_dim=64
        )
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
        model.save_pretrained(folder)
        flags |= {"init": folder, "tensor": 2}
        compare({"PyTorch's tensor parallelism": []}, flags, repeats)

        trace = Path(folder, "trace.json")
        run = train(PROGRAM, None, **flags | {"steps": 2, "trace": trace})
        line = next(line for line in run.output.splitlines() if "of state" in line)
        print(f"The whole state has {16 * model.num_parameters() / 1e6:.0f} MB, and {line}.")
        sizes = [
            event["args"]["bytes"]
            for event in json.loads(trace.read_text())["traceEvents"]
            if event["name"] == "tensor group" and event["pid"] == 1 and event["args"]["step"] == 1
        ]
        # In an all-reduce on two ranks, each sends as many bytes as the array has.
        formula = 8 * 2 * TOKENS_A_RANK * config.hidden_size // 2 * 4 * config.num_hidden_layers
        print(f"A rank sends {sum(sizes)} bytes in {len(sizes)} sums; the layers need {formula}.")


def compare_pipelines(flags: Flags, repeats: int) -> None:
    """A short first round finds PyTorch's best schedule, which then takes turns with ddp's."""

    def rate(run: Run) -> float:
        return float(flags["batch"] * flags["context"] / run.seconds(warm_up=1))

    peers = {name: [*TUNED, *peer(), *words] for name, words in PEER_SCHEDULES.items()}
    first = {name: rate(train(peers[name], None, **flags | {"steps": 2})) for name in peers}
    print("\n| The first round | Tokens/s |\n| --- | --- |")
    for name in first:
        print(f"| {name} | {first[name]:.2f} |")
    theirs = max(first, key=first.__getitem__)

    commands = {name: [*PROGRAM, *words] for name, words in OUR_SCHEDULES.items()}
    commands[theirs] = peers[theirs]
    turns = [
        {name: train(command, None, **flags) for name, command in commands.items()}
        for _ in range(repeats)
    ]
    rates = [{name: rate(run) for name, run in turn.items()} for turn in turns]
    ours = max(OUR_SCHEDULES, key=lambda name: statistics.median(turn[name] for turn in rates))
    for turn in rates:
        turn[f"{ours} / {theirs}"] = turn[ours] / turn[theirs]
    print()
    print_spreads("A pipeline, tokens/s", rates, digits=2)
    difference = max(largest_difference(run, turns[0][theirs]) for run in turns[0].values())
    print(f"\nThe losses of ddp and PyTorch differ by at most {difference:.1e}.")


def report_pipeline(text: Path, repeats: int) -> None:
    with smollm2_on(text) as flags:
        flags |= {"pipeline": 2, "batch": 8, "micro_batch": 1, "context": 128, "steps": 3}
        compare_pipelines(flags, repeats)
