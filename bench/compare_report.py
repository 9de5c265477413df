"""Runs ddp and its peers in turn, and prints their times and ratios."""

import argparse
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from bench import convergence_report, growth_report, llama_report
from bench.contenders import (
    Contender,
    Results,
    bare_loop,
    ddp,
    ddp_gpt,
    eager_or_compiled,
    gpt_step,
    on_each_core,
    open_mpi_all_reduce,
    open_mpi_send,
    program,
    pytorch,
    pytorch_command,
    take_turns,
)
from bench.plots import plot
from bench.runs import TUNED, chosen_text, output_of, positive, ratio_text

FLOATS = [4**power for power in range(14)]
MEBIBYTE_UP = FLOATS[9:]
PARAMETERS = 16 * 2**20


@dataclass(frozen=True)
class Flags:
    text: Path
    steps: int
    repeats: int
    plots: bool


def time_text(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.9995e-3 else f"{seconds * 1e3:.3g} ms"


def bytes_text(floats: int) -> str:
    unit = ((4 * floats).bit_length() - 1) // 10
    return f"{4 * floats >> 10 * unit} {['B', 'KiB', 'MiB'][unit]}"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_head(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*("---" for _ in cells))


def print_by_size(title: str, sizes: Sequence[int], results: Results) -> None:
    peers = [name for name in results.runs[0] if name != "ddp"]
    print_head(title, "ddp", *(f"{peer} / ddp" for peer in peers))
    for i, size in enumerate(sizes):
        ratios = (ratio_text(results.ratios(peer, i)) for peer in peers)
        print_row(bytes_text(size), time_text(results.median("ddp", i)), *ratios)


def print_against_open_mpi(title: str, results: Results, ours: str) -> None:
    print_head(title, ours, "Open MPI / ddp")
    for i, size in enumerate(FLOATS):
        ratio = ratio_text(results.ratios("Open MPI", i, over=ours))
        print_row(bytes_text(size), time_text(results.median(ours, i)), ratio)


def print_pair(work: str, results: Results, ours: str, peer: str) -> None:
    times = time_text(results.median(ours)), peer, time_text(results.median(peer))
    print_row(work, *times, ratio_text(results.ratios(peer, over=ours)))


def compare(work: str, ours: Contender, peer: str, theirs: Contender, flags: Flags) -> None:
    print_pair(work, take_turns({"ddp": ours, peer: theirs}, flags.repeats), "ddp", peer)


def print_pairs_head() -> None:
    print_head("Work", "ddp", "Peer", "Its time", "Peer / ddp")


def shared_memory(flags: Flags) -> None:
    contenders = {
        "ddp": ddp("all_reduce", "arena", *FLOATS),
        "The limit": bare_loop("all_reduce", *FLOATS),
        "Open MPI": open_mpi_all_reduce("sm", *FLOATS),
        "Gloo": pytorch("all_reduce", *FLOATS),
        "ddp in a std::vector": ddp("all_reduce", "vector", *FLOATS),
    }
    results = take_turns(contenders, flags.repeats)
    print_by_size("Shared memory", FLOATS, results)
    print_against_open_mpi("Shared memory", results, "ddp in a std::vector")
    if not flags.plots:
        return
    with plot("all-reduce") as figure:
        axes = figure.subplots()
        for name, style in zip(contenders, ["o-", "k:", "s-", "^-", "C0--"], strict=True):
            rates = [4 * size / results.median(name, i) / 1e9 for i, size in enumerate(FLOATS)]
            axes.plot(FLOATS[4:], rates[4:], style, label=name, markersize=4)
        axes.set(xscale="log", xlabel="size of the array", ylabel="GB/s", ylim=(0, None))
        axes.set_xticks(FLOATS[4:], map(bytes_text, FLOATS[4:]), fontsize="small")
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.legend(fontsize="small")


def tcp(flags: Flags) -> None:
    contenders = {
        "ddp": ddp("all_reduce", "tcp", *MEBIBYTE_UP),
        "Open MPI": open_mpi_all_reduce("tcp", *MEBIBYTE_UP),
        "Gloo": pytorch("all_reduce", *MEBIBYTE_UP),
    }
    print_by_size("Loopback TCP", MEBIBYTE_UP, take_turns(contenders, flags.repeats))


def send(flags: Flags) -> None:
    contenders = {
        "ddp": ddp("send", "arena", *FLOATS),
        "Open MPI": open_mpi_send(*FLOATS),
        "ddp in a std::vector": ddp("send", "vector", *FLOATS),
    }
    results = take_turns(contenders, flags.repeats)
    for ours in ("ddp", "ddp in a std::vector"):
        print_against_open_mpi("Send and receive", results, ours)


def step(flags: Flags) -> None:
    works = {
        "Default policies": "flat",
        "Zero1": "zero1",
        "Bf16": "bf16",
        "Bf16 and Zero1": "bf16_zero1",
        "10,000 tensors": "small_tensors",
        "Model-owned storage": "vector",
    }
    contenders = {name: ddp("step", work, PARAMETERS) for name, work in works.items()}
    contenders |= {
        "The bare loop": bare_loop("flat", PARAMETERS),
        "The bare loop of Zero1": bare_loop("zero1", PARAMETERS),
        "PyTorch": eager_or_compiled(lambda peer: program([*peer, "step"], PARAMETERS)),
        "FSDP2": program([*TUNED, *pytorch_command("mixed_step")], PARAMETERS),
    }
    results = take_turns(contenders, flags.repeats)
    print_pairs_head()
    for ours, peers in {
        "Default policies": ["PyTorch", "The bare loop"],
        "Zero1": ["PyTorch", "The bare loop of Zero1"],
        "Bf16": ["FSDP2"],
        "Bf16 and Zero1": ["FSDP2"],
        "10,000 tensors": ["Default policies"],
        "Model-owned storage": ["Default policies", "PyTorch"],
    }.items():
        for peer in peers:
            print_pair(ours, results, ours, peer)


def optimizers(flags: Flags) -> None:
    works = {
        "One optimizer": "one",
        "Three groups": "groups",
        "reduce and step": "halves",
        "Ema": "ema",
    }
    contenders = {name: ddp("optimizers", work, 1024) for name, work in works.items()}
    results = take_turns(contenders, flags.repeats)
    print_pairs_head()
    for name in list(works)[1:]:
        print_pair(name, results, name, "One optimizer")

    contenders = {
        "ddp": ddp("optimizers", "muon", 512),
        "One rank": ddp("optimizers", "muon", 512, ranks=1),
        "PyTorch": pytorch("muon", 512),
    }
    results = take_turns(contenders, flags.repeats)
    for peer in list(contenders)[1:]:
        print_pair("Muon under Zero1", results, "ddp", peer)


def muon(flags: Flags) -> None:
    convergence_report.report(flags.text, flags.plots)


def gpt(flags: Flags) -> None:
    words = ["gpt", str(flags.steps), str(flags.text)]
    ours = ddp_gpt(flags.text, flags.steps, ranks=2, sequences=12)
    theirs = eager_or_compiled(lambda peer: gpt_step([*peer, *words], sequences=12))
    print_pairs_head()
    compare("The small GPT", ours, "PyTorch DDP", theirs, flags)


def efficiency(flags: Flags) -> None:
    def report(work: str, one: Contender, two: Contender) -> None:
        results = take_turns({"ddp": two, "one": one, "apart": on_each_core(one)}, flags.repeats)
        ratios = (ratio_text(results.ratios(peer)) for peer in ("one", "apart"))
        print_row(work, time_text(results.median("ddp")), *ratios)

    print_head("Work", "Two ranks", "One rank / two", "Two lone ranks at once / two")
    report("The small GPT", *(ddp_gpt(flags.text, flags.steps, n, 6 * n) for n in (1, 2)))
    for rows, stage in (32, "replicated"), (32, "zero1"), (256, "replicated"):
        steps = (ddp("mlp_step", stage, rows, ranks=ranks) for ranks in (1, 2))
        report(f"The MLP, {rows} rows a rank, {stage}", *steps)


def libtorch(flags: Flags) -> None:
    print_pairs_head()
    ours = program(["bazel-bin/bench/libtorch_mlp"])
    compare("The MLP in libtorch", ours, "PyTorch DDP", pytorch("mlp", 32), flags)


def links(flags: Flags) -> None:
    subprocess.run(["bench/links", f"--repeats={flags.repeats}"], check=True)


def llama(flags: Flags) -> None:
    llama_report.report(flags.text, flags.repeats)


def fsdp(flags: Flags) -> None:
    llama_report.report_zero3(flags.text, flags.repeats)


def tensor(flags: Flags) -> None:
    llama_report.report_tensor(flags.text, flags.repeats)


def pipeline(flags: Flags) -> None:
    llama_report.report_pipeline(flags.text, flags.repeats)


def saves(flags: Flags) -> None:
    gigabyte = 10**9 // 12
    blocking, background, copy = (ddp("save", w, gigabyte) for w in ("blocking", "stall", "memcpy"))
    print_pairs_head()
    compare("A blocking save", blocking, "torch.save and fsync", pytorch("save", gigabyte), flags)
    compare("The stall of a background save", background, "memcpy", copy, flags)


def growth(flags: Flags) -> None:
    growth_report.report(flags.text, flags.steps, flags.repeats)


def main() -> None:
    every: list[Callable[[Flags], None]] = [shared_memory, tcp, send, step, gpt, efficiency]
    every += [optimizers, muon, libtorch, links, llama, fsdp, tensor, pipeline, saves, growth]
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(prog="bench/compare", description=__doc__)
    parser.add_argument("--data", help="a text for the GPT and the Llama [the project's own]")
    parser.add_argument("--steps", type=positive, default=200, help="of the GPT [200]")
    parser.add_argument("--repeats", type=positive, default=5, help="turns of each contender [5]")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="some parts [all]")
    parser.add_argument("--plot", action="store_true", help="redraw the manual's plots")
    given = parser.parse_args()
    flags = Flags(chosen_text(parser, given.data), given.steps, given.repeats, given.plot)

    mpi_version = output_of(["mpirun", "--version"]).splitlines()[0].split()[-1]
    print(f"PyTorch {metadata.version('torch')}, Open MPI {mpi_version}")
    for name in given.only:
        parts[name](flags)


if __name__ == "__main__":
    main()
