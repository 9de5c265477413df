#!/usr/bin/env bash
# Reads the kernels' PTX for each architecture. That they spill nothing is checked as the .cubin
# files are built.
set -euo pipefail

check() {
  awk '
    function fail(reason) { print FILENAME ": " name ": " reason; failed = 1 }
    function close_kernel() {
      if (name !~ /(update|tile|zero|move|encode|squares)_kernel/) return
      ++kernels
      # An update moves the value, the gradient and each state. Rule<Optimizer, States, ...>
      arrays = match(name, /Lm[0-9]ELm/) ? substr(name, RSTART + 2, 1) + 1 : 1
      # The rule that only writes out the gradient reads no value.
      if (loads < (name ~ /update/ && name !~ /MeanGradient/ ? arrays + 1 : name !~ /zero/)) fail("too few 128-bit loads")
      if (stores < (name ~ /tile|squares/ ? 0 : arrays)) fail("too few 128-bit stores")
      if (loose) fail("arithmetic that could be fused, flushed or approximated")
    }
    /\.entry/ { close_kernel(); name = $0; loads = stores = loose = 0 }
    /ld\.global(\.nc)?\.(v4\..32|v2\..64)/ { ++loads }
    /st\.global(\.wb)?\.(v4\..32|v2\..64)/ { ++stores }
    /(add|sub|mul|div)\.f(32|64)|fma\.|\.ftz|\.approx/ { loose = 1 }
    /\.local/ { fail("local memory") }
    END { close_kernel(); exit failed || kernels < 4 }
  ' "$1"
}

files=0
for file; do
  [[ $file == *.ptx ]] || continue
  check "$file"
  files=$((files + 1))
done
((files == 3))
