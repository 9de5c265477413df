#!/usr/bin/env bash
# Trains the CUDA example on the model.
set -euo pipefail
on_model=$1 on_gpu=$2
for _ in {1..140}; do echo 'the quick brown fox jumps over the lazy dog'; done >"$TEST_TMPDIR/text"
flags=(--data "$TEST_TMPDIR/text" --context 2 --embedding 8 --hidden 16 --batch 16 --steps 40 --lr 0.03)

loss() { CUDA_MODEL_SCHEDULE=$2 "$on_model" "${flags[@]}" --ranks "$1" | sed -n 's/^validation loss //p'; }
one=$(loss 1 compute_first)
two=$(loss 2 communication_first)
three=$(loss 3 5)
echo "validation loss on 1, 2 and 3 ranks: $one $two $three"

# A model that ignores the context cannot get below the entropy of the text's bytes, which is 3.08.
awk "BEGIN { exit !($one < 2.5 && ($one - $two) ^ 2 < 1e-5 && ($one - $three) ^ 2 < 1e-5) }"

if [[ -e /dev/nvidiactl ]]; then
  echo "skipped: the error without a driver, since this machine has one"
else
  message=$("$on_gpu" "${flags[@]}" 2>&1) && exit 1
  echo "$message"
  [[ $message == *"no NVIDIA driver"* && $message != *$'\n'* ]]
fi
