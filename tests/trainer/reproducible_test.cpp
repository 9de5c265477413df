#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/platform.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

template <class Stage = ddp::Replicated, class Precision = ddp::Fp32,
          class Summation = ddp::Reproducible>
using Trainer = ddp::Trainer<test::Tensors<typename Precision::Value>, test::Communicator,
                             Summation, Stage, Precision, ddp::ClipNorm>;

/// How the closures of a run are dealt to its ranks, and how large its buckets are.
struct Deal {
  int ranks = 1;
  unsigned seed = 0;
  int bucket_bytes = 1 << 20;
};

/// The numbers of this rank's closures in a step. All ranks throw the dice alike.
std::vector<int> deal_closures(int step, const ddp::World& world, std::mt19937& dice) {
  std::vector<int> own;
  for (int number = 7 * step; number < 7 * step + 7; ++number) {
    if (static_cast<int>(dice() % 1000) % world.size() == world.rank()) own.push_back(number);
  }
  std::ranges::shuffle(own, std::mt19937{dice()});
  return own;
}

/// The reports and the values of three clipped steps, each of seven closures. Their gradients and
/// losses span many powers of two, so a sum in floating point would depend on its order.
template <class Stage, class Precision, class Summation = ddp::Reproducible>
std::vector<double> run(const Deal& deal, Precision precision = {}) {
  using T = typename Precision::Value;
  std::vector<double> of_rank_0;
  test::on_threads(deal.ranks, [&](ddp::World& world) {
    test::Tensors<T> model{{40, 3, 0, 150, 1, 17}, Stage::shards_gradients};
    Trainer<Stage, Precision, Summation> trainer{model, world, precision, ddp::AdamW{.lr = 0.05},
                                                 ddp::SizedBuckets{.bytes = deal.bucket_bytes}};
    const auto closure = [&](int number) {
      return [&, number](ddp::Backward& pass) {
        std::vector<T> gradient;
        for (const float x : test::noise(number, 211))
          gradient.push_back(
              static_cast<T>(std::ldexp(x / 3, 4 - number % 7 * 2) * pass.loss_scale()));
        return model.adding(gradient, {std::pow(10.0, number % 7 * 2) / 3, 0.1 * number})(pass);
      };
    };
    std::mt19937 dice{deal.seed};
    std::vector<double> seen;
    for (int step = 0; step < 3; ++step) {
      const std::vector<int> own = deal_closures(step, world, dice);
      const bool ends_in_step = dice() % 2 == 0 && !own.empty();
      for (std::size_t i = ends_in_step ? 1 : 0; i < own.size(); ++i)
        trainer.accumulate(closure(own[i]));
      const ddp::StepReport report = ends_in_step ? trainer.step(closure(own[0])) : trainer.step();
      CHECK(report.updated);
      seen.insert(seen.end(), {report.loss, report.count, report.grad_norm});
    }
    for (const ddp::detail::Wide<T> x : trainer.with_values([&] { return model.values(); }))
      seen.push_back(x);
    if (world.rank() == 0) of_rank_0 = seen;
  });
  return of_rank_0;
}

constexpr std::array deals{Deal{1, 1, 64}, Deal{2, 2, 700}, Deal{3, 3, 64}, Deal{8, 4}};

TEST_CASE("the same closures give the same bits at every stage, however they are dealt") {
  const std::vector<double> alone = run<ddp::Replicated, ddp::Fp32>({});
  for (const Deal& deal : deals) {
    CAPTURE(deal.ranks);
    CHECK(test::same_bits(run<ddp::Replicated, ddp::Fp32>(deal), alone));
    CHECK(test::same_bits(run<ddp::Zero1, ddp::Fp32>(deal), alone));
    CHECK(test::same_bits(run<ddp::Zero2, ddp::Fp32>(deal), alone));
    CHECK(test::same_bits(run<ddp::Zero3, ddp::Fp32>(deal), alone));
  }

  const std::vector<double> fastest = run<ddp::Replicated, ddp::Fp32, ddp::Fastest>({});
  CHECK(!test::same_bits(run<ddp::Replicated, ddp::Fp32, ddp::Fastest>(deals[2]), fastest));
  for (std::size_t i = 0; i < alone.size(); ++i) CHECK(alone[i] == doctest::Approx(fastest[i]));
}

TEST_CASE("the same closures give the same bits under a loss scale that grows") {
  const ddp::Fp16 precision{.initial_scale = 4, .growth_interval = 2};
  const std::vector<double> alone = run<ddp::Replicated>({}, precision);
  CHECK(alone[2] == doctest::Approx(run<ddp::Replicated, ddp::Fp32>({})[2]).epsilon(1e-3));
  for (const Deal& deal : deals) {
    CHECK(test::same_bits(run<ddp::Replicated>(deal, precision), alone));
    CHECK(test::same_bits(run<ddp::Zero2>(deal, precision), alone));
  }
}

/// One step of a closure for each term, which is the gradient of the last element. Terms are dealt
/// in turn.
template <class Stage = ddp::Replicated>
ddp::StepReport add_up(ddp::World& world, const std::vector<float>& terms,
                       const ddp::Reproducible& policy = {}) {
  test::Tensors model{{2, 20}, Stage::shards_gradients};
  Trainer<Stage> trainer{model, world, policy};
  for (int i = 0; const float term : terms) {
    std::vector<float> gradient(22);
    gradient.back() = term;
    if (i++ % world.size() == world.rank()) trainer.accumulate(model.adding(gradient));
  }
  return trainer.step();
}

TEST_CASE("a sum loses no small term beside large ones, or says that it is out of range") {
  const std::vector<float> terms{0x1p24F, 1, 1, -0x1p24F};
  for (const int ranks : {1, 2, 3, 4}) {
    test::on_threads(ranks, [&](ddp::World& world) {
      CHECK(add_up(world, terms, {.exponent = -22}).grad_norm == 0.5);
    });
    test::check_all_throw(ranks, [&](ddp::World& world) { add_up(world, terms); },
                          {"'1.w' on rank 0", "524288", ".exponent = -28", "raise"});
  }
  test::check_all_throw(2, [&](ddp::World& world) { add_up<ddp::Zero2>(world, {1, -1e30F}); },
                        {"'1.w' on rank 1"});
}

TEST_CASE("terms are rounded to the resolution, ties to even, and may reach the range's ends") {
  test::on_threads(1, [](ddp::World& world) {
    const auto rounded = [&](float term) {
      return add_up(world, {term}, {.exponent = 0}).grad_norm;
    };
    CHECK(rounded(0.51F) == 1);
    CHECK(rounded(-1.5) == 2);
    CHECK(rounded(2.5) == 2);
    CHECK(rounded(-0x1p47F) == 0x1p47);
    CHECK(rounded(0x1.fffffep46F) == 0x1.fffffep46);
    test::check_mentions(test::error_of([&] { rounded(0x1p47F); }), {"is beyond"});
  });
}

TEST_CASE("a gradient that is not finite stops the update, even if its integers cancel") {
  constexpr float nan = std::numeric_limits<float>::quiet_NaN();
  constexpr float infinity = std::numeric_limits<float>::infinity();
  test::on_threads(2, [&](ddp::World& world) {
    for (const std::vector<float>& terms :
         {std::vector{nan, nan}, {nan, -nan}, {infinity, 1, -infinity}, {1e30F, nan}}) {
      CHECK(!add_up(world, terms).updated);
      CHECK(!add_up<ddp::Zero2>(world, terms).updated);
    }
    test::Tensors model{{1}};
    Trainer<> trainer{model, world};
    CHECK(!trainer.step(model.adding({world.rank() == 1 ? nan : 1})).updated);
    CHECK(trainer.step(model.adding({3})).grad_norm == 3);
  });
}

TEST_CASE("a checkpoint brings its exponent, unless the program has chosen one") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    test::Tensors model{{1}};
    Trainer<>{model, world, ddp::Reproducible{.exponent = 0}}.save(scratch / "coarse");
    Trainer<ddp::Replicated, ddp::Fp32, ddp::Fastest> fastest{model, world};
    fastest.save(scratch / "fastest");
    fastest.load(scratch / "coarse");
    CHECK(fastest.step(model.adding({0.75})).grad_norm == 0.75);

    const auto norm_after = [&](const char* name, const ddp::Reproducible& policy) {
      test::Tensors other{{1}};
      Trainer<> trainer{other, world, policy};
      trainer.load(scratch / name);
      return trainer.step(other.adding({0.75})).grad_norm;
    };
    CHECK(norm_after("coarse", {}) == 1);
    CHECK(norm_after("coarse", {.exponent = -2}) == 0.75);
    CHECK(norm_after("fastest", {}) == 0.75);
  });
}

TEST_CASE("an exponent that is out of bounds, or differs between the ranks, is refused") {
  test::check_all_throw(2, [](ddp::World& world) { add_up(world, {}, {.exponent = -65}); },
                        {"from -64 to 16, not -65"});
  test::check_all_throw(2, [](ddp::World& world) { add_up(world, {}, {.exponent = world.rank()}); },
                        {"the ranks differ", "exponent of 0", "exponent of 1"});
}

}  // namespace
