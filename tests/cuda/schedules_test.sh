#!/usr/bin/env bash
# Runs a test program on the model under each fixed schedule and a random one, and in two other set-ups.
set -euo pipefail
program=$1

run() {
  echo "== $1"
  env "$1" "$program" --source-file-exclude='*/process_test.cpp' --minimal
}

for schedule in eager compute_first communication_first 1; do run "CUDA_MODEL_SCHEDULE=$schedule"; done
run CUDA_MODEL_GPUS=1

# A blocking call cannot be aborted, so only what succeeds can run in that mode.
echo "== NCCL_COMM_BLOCKING=1"
NCCL_COMM_BLOCKING=1 "$program" --source-file='*step_test.cpp,*nccl_test.cpp' --minimal
