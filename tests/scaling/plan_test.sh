#!/usr/bin/env bash
# Uses the planner as a person would. tests/outputs has other programs read its JSON and its SVG.
set -euo pipefail

program=$PWD/$1
cd "$TEST_TMPDIR"

# says PATTERN FLAGS...: all that the program writes, with its spaces squeezed, must match. It
# must fail if the pattern ends in "failed", and only then.
says() {
  local pattern=$1 output
  shift
  output=$("$program" "$@" 2>&1 | tr -s ' ' || echo failed)
  [[ $output == *$pattern* && ($pattern == *failed || $output != *failed) ]] ||
    { printf 'FAILED: %s\n' "$*" "$output" >&2 && exit 1; }
}

model=(--parameters 7.5e9 --ranks 64)
says "Replicated 120 GB does not fit*Zero1 31.4 GB*Zero2 16.6 GB*Zero3 1.88 GB" "${model[@]}"
says "fits in 80 GB is Zero1. Activations are extra" "${model[@]}"
says "Predicted, not measured* 1 Zero3*does not fit*> 64 Zero1* 4096 Zero1" "${model[@]}"
says "fits in 24 GB is Zero2*H100 datasheet, SXM" "${model[@]}" --memory 24
says "500 TFLOP/s*changed by flags" "${model[@]}" --tflops 500
says "Replicated 120 GB*fits in 24 GB is Zero3*H100" --parameters 7.5B --ranks 8 --memory "24 GB" --gpu H100
says "> 1000 Zero3" --parameters 7b --ranks 1k --sharding Zero3 --memory 80GB
says "No stage fits" --parameters 1e12 --ranks 2
says "Zero1 60.9 GB" "${model[@]}" --precision fp32
says "Replicated 60.0 GB" "${model[@]}" --optimizer-bytes 4
says "312 TFLOP/s*A100*Within: 300 GB/s*Between: 12.5 GB/s" "${model[@]}" --gpu a100 --network ethernet
says "> 24 Zero3" --parameters 1e9 --ranks 24 --sharding zero3

# 1 GB in one bucket takes 1 s between two nodes at 1 GB/s.
says "> 2 Replicated 8.00 1400 1000 28.6% " --parameters 5e8 --ranks 2 --ranks-per-node 1 \
  --between-bandwidth 1 --between-latency 0 --bucket-mib 1000 --first-bucket-mib 1GiB \
  --forward-ms 0.1s --backward-ms 200ms --update-ms 100

# Three micro-batches on two stages leave a quarter of the step idle.
layers=(--layers 80 --width 8192 --tokens 4096)
says "GB on the last*Bubble ms*> 2 Replicated 10.0 1200 * 300 75.0%" --parameters 1e9 "${layers[@]}" \
  --ranks 2 --pipeline 2 --micro-batches 3 --forward-ms 200 --update-ms 0 --within-bandwidth 1e6
says "Mesh: data * x tensor * x pipeline *Memory: * of 80 GB*Step:" \
  --parameters 70e9 "${layers[@]}" --ranks 512 --propose 4M
says '"proposal":{"data":1,"micro_batches":2,' --parameters 1e9 "${layers[@]}" --ranks 1 \
  --activations 1 --propose 8192 --json
says "no mesh of 8 ranks fits in 80 GB*failed" --parameters 70e9 "${layers[@]}" --propose 4M
says "--tensor cannot go with --propose*failed" --parameters 1e9 "${layers[@]}" --propose 4M --tensor 2
says "--pipeline needs --layers and --width*failed" --parameters 1e9 --pipeline 2

says "Node: 2 ranks*ddp::Host*Within:*(measured)*Between:*DGX" "${model[@]}" --measure
says "Node: 8 ranks*Within: 5.00 GB/s" "${model[@]}" --measure --ranks-per-node 8 --within-bandwidth 5

mkdir "my plots"
BUILD_WORKING_DIRECTORY="$PWD/my plots" says "Predicted" "${model[@]}" --svg "ü.svg"
[[ $(head -c 4 "my plots/ü.svg") == "<svg" ]]

says "--parameters X" --help
says "plan: --parameters is required*failed" --ranks 4
says "--parameters needs a number from 1 to 1e+15, not '7.5GB'*failed" --parameters 7.5GB
says "--ranks needs a whole number*failed" --parameters 1e9 --ranks 0
says "--gpu needs one of a100, h100, not 'v100'*failed" --parameters 1e9 --gpu v100
says "cannot write 'absent/x.svg': No such file*failed" --parameters 1e9 --svg absent/x.svg
