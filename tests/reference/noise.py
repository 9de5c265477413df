"""Seeded numbers that the C++ tests make too."""

import torch


def noise(stream, count, dtype=torch.float32):
    """The same numbers as `noise` in tests/support/noise.hpp."""
    values = []
    for index in range(count):
        x = (stream * 0x9E3779B1 + index * 0x85EBCA6B + 1) % 2**32
        x = (x ^ (x >> 15)) * 0x2C1B3C6D % 2**32
        x = (x ^ (x >> 12)) * 0x297A2D39 % 2**32
        values.append((x >> 16) / 32768 - 1)
    return torch.tensor(values, dtype=dtype)
