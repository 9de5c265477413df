#!/usr/bin/env bash
# Each header compiles with nothing before it but what it includes, and only those for Eigen and MPI
# need more than the system has. The headers that need CUDA have such a check among their own tests.
set -euo pipefail

compiler=$1
eigen=$PWD/${2%/Eigen/Core}
mpi=$(find "$TEST_SRCDIR" -path '*ddp_mpi/include/mpi.h' -printf %h -quit)
skipped='cuda|nccl'
[[ -n $mpi ]] || { skipped+='|/mpi[./]' && echo "skipped: the headers that need MPI"; }
cd include
mapfile -t headers < <(find ddp -name '*.hpp' | grep -vE "$skipped" | sort)

# Prints chains of headers, of which each includes, perhaps indirectly, all those before it. So one
# compilation checks a whole chain.
chains() {
  awk '
    function reach(top, header,    i) {
      if ((top, header) in reaches) return
      reaches[top, header]; size[top]++
      for (i = 1; i <= count[header]; i++) reach(top, includes[header, i])
    }
    function largest_left(top,    header, best) {
      for (header in left) {
        if ((top == "" || (top, header) in reaches) && size[header] > size[best]) best = header
      }
      return best
    }
    FNR == 1 { left[FILENAME] }
    /^#include "/ { split($0, parts, "\""); includes[FILENAME, ++count[FILENAME]] = parts[2] }
    END {
      for (header in left) reach(header, header)
      while ((header = largest_left("")) != "") {
        for (chain = ""; header != ""; header = largest_left(header)) {
          chain = header " " chain
          delete left[header]
        }
        print chain
      }
    }' "$@"
}

checked=0
while read -ra chain; do
  flags=(-std=c++20 -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror -I.)
  [[ ${chain[-1]} != ddp/eigen.hpp ]] || flags+=(-isystem "$eigen")
  [[ ${chain[-1]} != */mpi[./]* ]] || flags+=(-isystem "$mpi")
  printf '#include <%s>\n' "${chain[@]}" | "$compiler" "${flags[@]}" -fsyntax-only -x c++ -
  ((checked += ${#chain[@]}))
done < <(chains "${headers[@]}")
((checked == ${#headers[@]} && checked > 0))
