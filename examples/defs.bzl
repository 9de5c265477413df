"""The examples that are one file, and need only the core and Eigen."""

SMALL_EXAMPLES = [
    "collectives",
    "elastic",
    "flat_buffers",
    "gan",
    "linear",
    "model_forms",
    "observers",
    "optimizers",
    "own_policies",
    "pipeline",
    "plain_vectors",
    "resume",
    "scaling",
    "sharded",
    "tensor_parallel",
    "tokens",
]
