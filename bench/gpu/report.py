"""`python -m bench.gpu.report MEASURE` runs the fused update's benchmark beside PyTorch."""

import statistics
import subprocess
import sys
import time

import torch

from bench.gpu.verdicts import Verdicts

ELEMENTS = 2**28
# These are the bytes moved for each float. A copy reads and writes it. The update zeroes the
# gradient, reads it for the norm, and then reads four arrays and writes three.
COPY_BYTES = 8
UPDATE_BYTES = 36


def pytorch_seconds(elements: int, device: str) -> float:
    """Times clipping, fused AdamW and zeroing, with the trials of bench/timing.hpp."""
    flat = torch.zeros(elements, device=device)
    tensors = [torch.zeros(elements // 16, device=device) for _ in range(16)]
    for tensor, view in zip(tensors, flat.chunk(16), strict=True):
        tensor.grad = view
    optimizer = torch.optim.AdamW(tensors, fused=True)
    synchronize = torch.get_device_module(device).synchronize
    results = []
    for _ in range(3 + 21):
        flat.fill_(0.75)
        synchronize()
        start = time.perf_counter()
        torch.nn.utils.clip_grad_norm_(tensors, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        synchronize()
        results.append(time.perf_counter() - start)
    return statistics.median(results[3:])


def report(measure: str, ranks: int, elements: int, device: str) -> None:
    command = [measure, str(ranks), str(elements)]
    ours = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    copy, update, step = map(float, ours.split())
    theirs = pytorch_seconds(elements, device)
    copy_rate = COPY_BYTES * elements / copy / 1e9
    update_rate = UPDATE_BYTES * elements / update / 1e9
    share, ratio = update_rate / copy_rate, theirs / update
    print(f"Device-to-device copy: {copy_rate:.0f} GB/s")
    print(f"Clip + AdamW + zero, {elements} parameters: {update * 1e3:.3f} ms")
    print(f"The same with the all-reduce over {ranks} GPUs: {step * 1e3:.3f} ms")
    verdicts = Verdicts()
    verdicts.check(share >= 0.92, f"{update_rate:.0f} GB/s, {share:.0%} of the copy's (92%)")
    verdicts.check(ratio >= 1.5, f"{ratio:.2f} times as fast as PyTorch's {theirs:.4f} s (1.5)")
    verdicts.finish()


if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    print(f"{gpus} x {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    # Both sides together need 32 bytes for each element.
    fitting = torch.cuda.mem_get_info()[0] // 48 // 2**20 * 2**20
    report(sys.argv[1], gpus, min(ELEMENTS, fitting), "cuda")
