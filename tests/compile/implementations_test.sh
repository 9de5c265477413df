#!/usr/bin/env bash
# Each way of building finds every .ipp file: Bazel and CMake by its folder, a hand-made build
# through src.hpp, and header-only use through the header that declares its functions.
set -euo pipefail

cd include
mapfile -t files < <(find -L ddp -name '*.ipp' | sort)
mapfile -t headers < <(find -L ddp \( -name '*.hpp' -o -name '*.cuh' \) -not -path ddp/src.hpp)
failed=0
fault() { echo "$1" && failed=1; }

# The files that a header includes in header-only mode, and in that mode alone.
guarded=$(awk -F '"' '
  FNR == 1 || /^#(else|endif)/ { is_guarded = 0 }
  /^#if.* !defined\(DDP_SEPARATE_COMPILATION\)/ { is_guarded = 1 }
  /^#include ".*\.ipp"/ && is_guarded { print $2 }' "${headers[@]}")

for file in "${files[@]}"; do
  [[ ${file%/*} == */impl ]] || fault "$file is not in a folder named impl"
  grep -qF "#include \"$file\"" ddp/src.hpp || fault "src.hpp does not include $file"
  # A file without DDP_DECL only instantiates templates, which header-only use does by itself.
  if grep -q DDP_DECL "$file" && ! grep -qxF "$file" <<<"$guarded"; then
    fault "no header includes $file under '#if !defined(DDP_SEPARATE_COMPILATION)'"
  fi
done

for file in $(awk -F '"' '/^#include "/ { print $2 }' ddp/src.hpp); do
  [[ -e $file ]] || fault "src.hpp includes $file, which does not exist"
done
((!failed && ${#files[@]} > 0))
