#!/usr/bin/env bash
# Each header compiles with nothing before it, and only eigen.hpp needs more than the system has.
# tests/cuda has the same check for the headers that need CUDA.
set -euo pipefail

compiler=$1
eigen=${2%/Eigen/Core}
headers=$(cd include && find ddp -name '*.hpp' | grep -vE 'cuda|nccl' | sort)
[[ $headers == *ddp/trainer.hpp* ]]

for header in $headers; do
  flags=(-std=c++20 -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror -Iinclude)
  [[ $header != ddp/eigen.hpp ]] || flags+=(-isystem "$eigen")
  echo "#include <$header>" | "$compiler" "${flags[@]}" -fsyntax-only -x c++ -
done
