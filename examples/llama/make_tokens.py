"""Turns a text into tokens for --tokens, with a Hugging Face model's own tokenizer."""

import argparse
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a model's folder, or its name on Hugging Face")
parser.add_argument("text", type=Path, help="a file of UTF-8")
parser.add_argument("tokens", type=Path, help="the .npy file to write")
given = parser.parse_args()
if given.tokens.suffix != ".npy" or not given.tokens.parent.is_dir():
    parser.error("the output must be a .npy file in a folder that exists")

try:
    text = given.text.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(given.model)(text, verbose=False).input_ids
except (OSError, ValueError) as error:
    parser.error(f"cannot tokenize {given.text} for {given.model}: {error}")
if len(tokens) < 2:
    parser.error(f"{given.text} is empty, or {given.model} lacks its tokenizer's files")
np.save(given.tokens, np.array(tokens, dtype=np.uint32))
print(f"wrote {len(tokens)} tokens to {given.tokens}")
