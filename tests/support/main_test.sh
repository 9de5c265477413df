#!/usr/bin/env bash
# A test program counts a skipped case as skipped, and fails if its filter matches nothing.
set -euo pipefail
program=$1

[[ $("$program" --test-case=passes,skips | tail -n 1) == "1 passed, 0 failed, 1 skipped" ]]
output=$("$program" --test-case=fails) && exit 1
[[ $output == *"0 passed, 1 failed, 0 skipped" ]]
output=$("$program" --test-case=absent) && exit 1
[[ $output == *"no test case matches"* ]]
