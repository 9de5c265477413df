// Many ranks against one, and against each other.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <doctest/doctest.h>

#include "ddp/data/sampler.hpp"
#include "ddp/policy/clipping/clip_norm.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/policy/schedule/schedule.hpp"
#include "ddp/trainer.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/fit.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using test::fit;
using test::Run;

TEST_CASE_TEMPLATE("W ranks match one rank with the large batch, and each other bit for bit",
                   Communicator, ddp::Host, ddp::SharedMemory, ddp::TcpRing) {
  test::check_equivalence<Communicator>({1, 2, 3, 8});
}

TEST_CASE_TEMPLATE("replicas agree when each process takes another SIMD path", Communicator,
                   ddp::SharedMemory, ddp::TcpRing) {
  using ddp::detail::SimdPath;
  if (ddp::detail::widest_simd_path() != SimdPath::avx512) {
    MESSAGE("skipped in part: this processor lacks an instruction set");
  }
  const auto [status, errors] = test::on_processes({.ranks = 3}, [](ddp::World& world) {
    ddp::detail::simd_path() =
        std::min(static_cast<SimdPath>(world.rank()), ddp::detail::widest_simd_path());
    return fit<Communicator>(world).replicas_agree ? 0 : 1;
  });
  CHECK_MESSAGE(status == 0, errors);
}

TEST_CASE("over shared memory, even inexact sums do not depend on the size of the buckets") {
  test::on_threads(3, [](ddp::World& world) {
    const Run small = fit<ddp::SharedMemory>(world, 1, 1);
    const Run large = fit<ddp::SharedMemory>(world, 1, 1 << 20);
    CHECK(test::same_bits(small.values, large.values));
  });
}

TEST_CASE("over the ring, a step sends 2(W-1)/W of the gradient") {
  test::on_threads(3, [](ddp::World& world) {
    test::Tensors model{{4800, 9600}};
    test::FitTrainer<ddp::TcpRing> trainer{model, world, ddp::SizedBuckets{.bytes = 1},
                                           ddp::Schedule{[](std::int64_t) { return 1.0; }}};
    const std::int64_t before = trainer.communicator().bytes_sent();
    trainer.step(model.adding(model.values()));
    CHECK(trainer.communicator().bytes_sent() - before ==
          sizeof(float) * 14'400 * 4 / 3 + 2 * sizeof(ddp::detail::Call));
  });
}

TEST_CASE("replicas agree when their maths libraries differ in the last bits") {
  test::on_threads(2, [](ddp::World& world) {
    CHECK(fit<ddp::Host>(world, 1 + 1e-12 * world.rank()).replicas_agree);
  });
}

}  // namespace
