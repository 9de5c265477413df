"""Hosts, which are the network namespaces that the calling script has made."""

import os
import subprocess
import sys
from itertools import cycle

from bench.runs import Command

HOSTS = "abcd"


def output_on_hosts(command: Command, hosts: int = 2) -> str:
    """Runs a rank on each host, pinned to the cores in turn, and returns what rank 0 prints."""
    job = {"WORLD_SIZE": str(hosts), "MASTER_ADDR": "10.1.0.1", "MASTER_PORT": "29500"}
    job |= {"DDP_SECRET": "sesame", "GLOO_SOCKET_IFNAME": "eth0", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    cores = cycle(sorted(os.sched_getaffinity(0)))
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, "taskset", "-c", str(next(cores)), *command],
            env={**os.environ, **job, "RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, host in enumerate(HOSTS[:hosts])
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode != 0 for rank in ranks):
        sys.exit(f"{' '.join(command)} failed")
    return outputs[0]


def limit_links(bits_per_second: float, hosts: int = 2) -> None:
    bucket = ["rate", f"{bits_per_second:.0f}bit", "burst", "256kb", "latency", "50ms"]
    for host in HOSTS[:hosts]:
        subprocess.run(
            ["tc", "-n", host, "qdisc", "replace", "dev", "eth0", "root", "tbf", *bucket],
            check=True,
        )
