#!/usr/bin/env bash
# A program does not link without the compiled core, or with one that has other containers.
set -euo pipefail

compiler=("$1" -x c++ -std=c++20 -Iinclude)
echo '#include <ddp/error.hpp>
int main() {}' >"$TEST_TMPDIR/main.cpp"
printf '#include <ddp/detail/impl/%s.ipp>\n' error text quoted |
  "${compiler[@]}" -DDDP_SEPARATE_COMPILATION -c - -o "$TEST_TMPDIR/core.o"

link() {
  "${compiler[@]}" -DDDP_SEPARATE_COMPILATION "$TEST_TMPDIR/main.cpp" -x none "$@" -lstdc++ -lm -o "$TEST_TMPDIR/main" 2>&1
}

refuses() {
  local output
  output=$("${@:2}") && return 1
  [[ $output == *"$1"* ]] || { echo "wanted '$1', got: $output" && return 1; }
}

link "$TEST_TMPDIR/core.o"
refuses link_the_compiled_core link
refuses ::GLIBCXX_DEBUG link "$TEST_TMPDIR/core.o" -D_GLIBCXX_DEBUG
refuses link_the_compiled_core link "$TEST_TMPDIR/core.o" -D_GLIBCXX_USE_CXX11_ABI=0

defines_too_late() {
  printf '#include <ddp/error.hpp>\n#define DDP_SEPARATE_COMPILATION\n#include <ddp/src.hpp>\n' |
    "${compiler[@]}" -E - -o /dev/null 2>&1
}
refuses "before any include" defines_too_late
