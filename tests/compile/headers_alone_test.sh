#!/usr/bin/env bash
# Each header compiles with nothing before it but what it includes, and only those for Eigen, MPI and
# CUDA need more than the system has. Those for the GPU's side are checked among CUDA's own tests,
# and those for libtorch come first in its own.
set -euo pipefail

compiler=$1
eigen=$PWD/${2%/Eigen/Core}
mpi=$(find "$TEST_SRCDIR" -path '*ddp_mpi/include/mpi.h' -printf %h -quit)
cuda=$(find "$TEST_SRCDIR" -path '*ddp_cuda/*/cuda_runtime_api.h' -printf %h -quit)
nccl=$(find "$TEST_SRCDIR" -path '*ddp_cuda/*/nccl.h' -printf %h -quit)
skipped='^ddp/nccl.hpp|^ddp/torch'
[[ -n $mpi ]] || { skipped+='|/mpi[./]' && echo "skipped: the headers that need MPI"; }
[[ -n $cuda ]] || { skipped+='|cuda|nccl' && echo "skipped: the headers that need CUDA"; }
cd include
mapfile -t headers < <(find ddp -name '*.hpp' | grep -vE "$skipped" | sort)

# Many headers include one of these, which then need not be parsed each time. The largest is first.
bases=(ddp/checkpoint/state_dict.hpp ddp/world/world.hpp ddp/detail/posix/file_descriptor.hpp)

# Prints chains of headers, of which each includes, perhaps indirectly, all those before it. So one
# compilation checks a whole chain. Before each stands a base that its first header includes, or "-".
chains() {
  awk -v bases="${bases[*]}" '
    function reach(top, header,    i) {
      if ((top, header) in reaches) return
      reaches[top, header]; size[top]++
      for (i = 1; i <= count[header]; i++) reach(top, includes[header, i])
    }
    function base_of(header,    i) {
      for (i = 1; i in base; i++) if (header != base[i] && (header, base[i]) in reaches) return base[i]
      return "-"
    }
    function largest_left(top,    header, best) {
      for (header in left) {
        if (top != "" && !((top, header) in reaches && base_of(header) == base_of(top))) continue
        if (size[header] > size[best]) best = header
      }
      return best
    }
    FNR == 1 { left[FILENAME] }
    /^#include "/ { split($0, parts, "\""); includes[FILENAME, ++count[FILENAME]] = parts[2] }
    END {
      split(bases, base, " ")
      for (header in left) reach(header, header)
      while ((header = top = largest_left("")) != "") {
        for (chain = ""; header != ""; header = largest_left(header)) {
          chain = header " " chain
          delete left[header]
        }
        print base_of(top), chain
      }
    }' "$@"
}

common=(-std=c++20 -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror -I.)
for base in "${bases[@]}"; do
  echo "#include <$base>" >"$TEST_TMPDIR/${base##*/}"
  "$compiler" "${common[@]}" -x c++-header "$TEST_TMPDIR/${base##*/}"
done

checked=0
while read -r base rest; do
  read -ra chain <<<"$rest"
  flags=("${common[@]}")
  [[ $base == - ]] || flags+=(-include "$TEST_TMPDIR/${base##*/}")
  [[ ${chain[-1]} != ddp/eigen.hpp ]] || flags+=(-isystem "$eigen")
  [[ ${chain[-1]} != */mpi[./]* ]] || flags+=(-isystem "$mpi")
  [[ ${chain[-1]} != */@(cuda|nccl)/* ]] || flags+=(-isystem "$cuda" -isystem "$nccl")
  # The absent header stops the compiler before it instantiates templates, which other tests do.
  output=$(printf '#include <%s>\n' "${chain[@]}" the-end |
    LC_ALL=C "$compiler" "${flags[@]}" -fsyntax-only -x c++ - 2>&1) || true
  [[ $(grep 'error: ' <<<"$output" | head -n 1) == *the-end* ]] || { echo "$output" && exit 1; }
  ((checked += ${#chain[@]}))
done < <(chains "${headers[@]}")
((checked == ${#headers[@]} && checked > 0))
