#include "ddp/policy/schedule/schedule.hpp"

#include <cstdint>
#include <numbers>

#include <doctest/doctest.h>

#include "ddp/policy/schedule/cosine.hpp"

#include "tests/support/checks.hpp"

namespace {

TEST_CASE("a warm-up never wastes a step on a rate of 0") {
  const ddp::Warmup warmup{.steps = 4};
  CHECK(warmup.factor(0) == 0.25);
  CHECK(warmup.factor(3) == 1);
  CHECK(warmup.factor(1000) == 1);
  CHECK(ddp::Warmup{}.factor(0) == 1);
}

TEST_CASE("a cosine warms up, decays to its final factor and stays there") {
  const ddp::Cosine cosine{.warmup_steps = 10, .total_steps = 110, .final_factor = 0.2};
  CHECK(cosine.factor(4) == 0.5);
  CHECK(cosine.factor(10) == 1);
  CHECK(cosine.factor(35) == doctest::Approx(0.2 + 0.4 * (1 + std::numbers::sqrt2 / 2)));
  CHECK(cosine.factor(60) == doctest::Approx(0.6));
  CHECK(cosine.factor(110) == 0.2);
  CHECK(cosine.factor(500) == 0.2);
  CHECK(ddp::Cosine{.warmup_steps = 5, .total_steps = 5}.factor(5) == 0);
}

TEST_CASE(
    "a larger batch ramps from the old rate to the scaled one, and a smaller starts at its own") {
  const ddp::LinearScaling linear{.batch = 8192, .base_batch = 256, .warmup_steps = 10};
  CHECK(linear.factor(0) == 1);
  CHECK(linear.factor(5) == 16.5);
  CHECK(linear.factor(10) == 32);
  CHECK(linear.factor(1000) == 32);
  CHECK(ddp::LinearScaling{64, 256, 10}.factor(0) == 0.25);

  CHECK(ddp::SquareRootScaling{900, 100, 4}.factor(2) == 2);
  CHECK(ddp::SquareRootScaling{900, 100}.factor(0) == 3);
}

TEST_CASE("any function is a schedule") {
  const ddp::Schedule halving{[](std::int64_t steps) { return steps < 3 ? 1.0 : 0.5; }};
  CHECK(halving.factor(2) == 1);
  CHECK(halving.factor(3) == 0.5);
}

TEST_CASE("impossible lengths are refused") {
  const auto error_for = [](auto schedule) {
    return test::error_of([&] { static_cast<void>(schedule.factor(0)); });
  };
  test::check_mentions(error_for(ddp::Warmup{-1}), {"-1 steps"});
  test::check_mentions(error_for(ddp::LinearScaling{.batch = 8}), {"base_batch (0)"});
  test::check_mentions(error_for(ddp::SquareRootScaling{8, 4, -1}), {"-1 steps"});
  test::check_mentions(error_for(ddp::Cosine{}), {"total_steps (0)"});
  test::check_mentions(error_for(ddp::Cosine{9, 8}), {"warmup_steps (9)"});
}

}  // namespace
