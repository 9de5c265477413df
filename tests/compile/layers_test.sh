#!/usr/bin/env bash
# Includes point one way: a folder includes only itself and those before it. See the architecture.
# That holds for the .ipp files too. Those in ddp/impl belong to the top-level headers, which are free.
set -euo pipefail

cd include
find -L ddp -mindepth 2 -type f -not -path 'ddp/impl/*' | sort | xargs awk '
  BEGIN { for (i = split("detail world device model transport policy checkpoint scaling data step torch testing", names); i > 0; i--) level[names[i]] = i }
  FNR == 1 {
    split(FILENAME, own, "/")
    if (!(own[2] in level)) { print FILENAME " is in a folder without a place in the order"; faults++ }
  }
  /^#include "ddp\/[a-z]*\// && !(/step\/step_report.hpp/ && own[2] ~ /policy|data/) {
    ++includes
    split($2, other, "/")
    if (level[other[2]] > level[own[2]]) { print FILENAME " includes " $2; faults++ }
  }
  /^#include "ddp\/[a-z]*.hpp/ && !/(count|error|half).hpp/ && own[2] != "testing" { print FILENAME " includes " $2; faults++ }
  END { exit faults > 0 || includes == 0 }'
