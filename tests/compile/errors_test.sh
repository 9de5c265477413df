#!/usr/bin/env bash
# mistakes.cpp compiles as it is. Each mistake in it, switched on, gives one short error that says
# what its comment says.
set -euo pipefail

compiler=$1
source=tests/compile/mistakes.cpp
list=$TEST_TMPDIR/list
sed -En 's|^#(el)?if !?defined\(([A-Z_]+)\) +// (.*)|\2 \3|p' "$source" >"$list"
(($(wc -l <"$list") == $(grep -c 'defined(' "$source")))

# The library takes far longer to compile than a mistake does. So one unit holds a copy of the
# program for each mistake, which the compiler's messages call by that name.
unit() {
  local mistake
  grep '^#include' "$source"
  for mistake in NO_MISTAKE $(cut -d ' ' -f 1 "$list"); do
    printf 'namespace with_%s {\n#define %s\n#line 1 "%s"\n' "$mistake" "$mistake" "$mistake"
    sed 's/^#include.*//' "$source"
    printf '#undef %s\n}\n' "$mistake"
  done
}

flags=(-std=c++20 -Wall -Wextra -Werror -Iinclude -DDDP_SEPARATE_COMPILATION)
unit | { LC_ALL=C "$compiler" "${flags[@]}" -fsyntax-only -x c++ - 2>&1 || true; } |
  awk '
    NR == FNR { mistake = $1; sub(/^[^ ]+ /, ""); wanted[mistake] = $0; next }
    # An account starts with the instantiations that lead to the program, and so to its name.
    /: In (instantiation|substitution) of|: In .*function|^In file included/ { is_named = 0 }
    { pending = pending $0 "\n"; ++count }
    match($0, /^[A-Z_]+:/) { mistake = substr($0, 1, RLENGTH - 1); is_named = 1 }
    !is_named && match($0, /with_[A-Z_]+::/) { mistake = substr($0, RSTART + 5, RLENGTH - 7) }
    /error: / { is_named = 1; ++errors[mistake]; said[mistake] = $0 }
    is_named { text[mistake] = text[mistake] pending; lines[mistake] += count; pending = ""; count = 0 }
    END {
      for (mistake in wanted) {
        if (errors[mistake] == 1 && lines[mistake] <= 40 && said[mistake] ~ /ddp: / &&
            index(said[mistake], wanted[mistake])) continue
        printf "%s: wanted one short error with \"%s\", got:\n%s\n", mistake, wanted[mistake], text[mistake]
        failed = 1
      }
      printf "%s", text["NO_MISTAKE"]
      exit failed || text["NO_MISTAKE"] != ""
    }' "$list" -
