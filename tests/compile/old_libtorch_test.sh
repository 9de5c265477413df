#!/usr/bin/env bash
# A libtorch that is too old gives one error, which says so.
set -euo pipefail

mkdir "$TEST_TMPDIR/torch"
for version in 1.13 2.6; do
  printf '#define TORCH_VERSION_MAJOR %s\n#define TORCH_VERSION_MINOR %s\n' "${version%.*}" \
    "${version#*.}" >"$TEST_TMPDIR/torch/version.h"
  output=$(echo '#include <ddp/torch.hpp>' |
    LC_ALL=C "$1" -std=c++20 -Iinclude -I"$TEST_TMPDIR" -fsyntax-only -x c++ - 2>&1) && exit 1
  [[ $(grep -c 'error: ' <<<"$output") == 1 && $output == *"needs libtorch 2.7 or newer"* ]]
done
