"""Compiler flags that several packages share."""

# For a model's own matrix products: all that this processor has. The library needs no such flags.
NATIVE = [
    "-march=native",
    # g++ 12 warns falsely about its own AVX-512 intrinsics.
    "-Wno-uninitialized",
]
