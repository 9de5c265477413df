#pragma once

#include <doctest/doctest.h>

#include "ddp/device/cpu/simd/dispatch.hpp"

namespace test {

void on_each_path(const auto& action) {
  using enum ddp::detail::SimdPath;
  for (const auto path : {portable, avx2, avx512}) {
    CAPTURE(path);
    if (path > ddp::detail::widest_simd_path()) {
      MESSAGE("skipped: this processor lacks the instruction set");
      continue;
    }
    ddp::detail::simd_path() = path;
    action();
  }
}

}  // namespace test
