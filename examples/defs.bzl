"""The examples that are one file, and need only the core."""

SMALL_EXAMPLES = [
    "collectives",
    "elastic",
    "gan",
    "model_forms",
    "observers",
    "own_policies",
    "plain_vectors",
    "resume",
    "scaling",
    "sharded",
    "tokens",
]
