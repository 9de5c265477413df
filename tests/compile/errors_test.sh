#!/usr/bin/env bash
# mistakes.cpp compiles as it is. Each mistake in it, switched on, gives one short error that says
# what its comment says.
set -euo pipefail

compiler=$1
source=tests/compile/mistakes.cpp
flags=(-std=c++20 -Wall -Wextra -Werror -Iinclude)

# The library is parsed once, where the compiler can do that.
echo '#include <ddp/ddp.hpp>' >"$TEST_TMPDIR/library.hpp"
"$compiler" "${flags[@]}" -x c++-header "$TEST_TMPDIR/library.hpp" -o "$TEST_TMPDIR/library.hpp.gch"
compile() {
  LC_ALL=C "$compiler" "${flags[@]}" -include "$TEST_TMPDIR/library.hpp" -fsyntax-only "$@" "$source"
}

compile

failures=0
mistakes=0
while read -r mistake expected; do
  mistakes=$((mistakes + 1))
  output=$(compile "-D$mistake" 2>&1 || true)
  errors=$(grep 'error: ' <<<"$output" || true)
  if [[ $errors != *"ddp: "*"$expected"* || $errors == *$'\n'* || $(wc -l <<<"$output") -gt 40 ]]; then
    printf '%s: wanted one short error with "%s", got:\n%s\n' "$mistake" "$expected" "$output"
    failures=$((failures + 1))
  fi
done < <(sed -En 's|^#(el)?if !?defined\(([A-Z_]+)\) +// (.*)|\2 \3|p' "$source")

((mistakes == $(grep -c 'defined(' "$source") && failures == 0))
