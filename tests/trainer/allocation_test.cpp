#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>

#include <doctest/doctest.h>

#include "ddp/policy/clipping/clip_norm.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/policy/schedule/cosine.hpp"
#include "ddp/trainer.hpp"

#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

std::atomic<long> allocations = 0;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

}  // namespace

// Every form of `new`, on every thread, ends in glibc's allocator by one of these two doors.
// NOLINTBEGIN(*-reserved-identifier, *-identifier-naming, *-declaration-parameter-name)
extern "C" void* __libc_malloc(std::size_t bytes);
extern "C" void* __libc_memalign(std::size_t alignment, std::size_t bytes);

extern "C" void* malloc(std::size_t bytes) noexcept {
  ++allocations;
  return __libc_malloc(bytes);
}

extern "C" void* aligned_alloc(std::size_t alignment, std::size_t bytes) noexcept {
  ++allocations;
  return __libc_memalign(alignment, bytes);
}
// NOLINTEND(*-reserved-identifier, *-identifier-naming, *-declaration-parameter-name)

namespace {

template <class Communicator, class Stage>
void check_no_allocation(Stage stage = {}) {
  test::on_threads(3, [&](ddp::World& world) {
    const long at_start = allocations;
    test::Tensors model{{140'000, 50'000, 7, 7}, Stage::shards_gradients};
    model.options(2).weight_decay = false;
    ddp::Trainer trainer{model,
                         world,
                         Communicator{world},
                         stage,
                         ddp::SizedBuckets{.bytes = 20},
                         ddp::ClipNorm{1},
                         ddp::Cosine{.total_steps = 1000}};
    const auto closure = [&](ddp::Backward& pass) {
      const ddp::ValueGuard guard = pass.use(model);
      for (std::size_t i = 0; i < model.count(); ++i) model.value(i);
      for (std::size_t i = model.count(); i-- > 0;) std::ranges::fill(model.grad(i), 1);
      pass.ready(model);
      return ddp::Loss{.sum = 1, .count = 1};
    };
    for (int i = 0; i < 3; ++i) trainer.step(closure);
    world.barrier();

    const long when_warm = allocations;
    // This is long enough for heartbeats too. A full check maps sharded gradients anew.
    while (trainer.steps() < (Stage::shards_gradients ? 256 : 300)) {
      trainer.accumulate(closure);
      trainer.step(closure);
    }
    const long at_end = allocations;
    world.barrier();
    CHECK(when_warm > at_start);  // The counter works.
    CHECK(at_end == when_warm);
  });
}

TEST_CASE("a step allocates nothing once warm, on any thread") {
  check_no_allocation<ddp::Host, ddp::Replicated>();
  check_no_allocation<ddp::TcpRing, ddp::Replicated>();
  check_no_allocation<ddp::Host, ddp::Zero3>();
  check_no_allocation<ddp::TcpRing>(ddp::Zero2{.overlap_gather = true});
}

}  // namespace
