// What only the model can show: errors of NCCL, stuck GPUs, and what a step asks of CUDA.
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <latch>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/cuda/model/control.hpp"
#include "tests/cuda/platform.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/layers.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using namespace std::chrono_literals;
using cuda_model::NcclFailure;
using Model = test::Tensors<>;
using Trainer = ddp::Trainer<Model, ddp::Nccl, ddp::AdamW>;
using Parts = std::initializer_list<std::string_view>;
using test::check_mentions;
using test::error_of;

TEST_CASE(
    "a usual step has ten launches on its own thread, one host wait and no allocation, for any "
    "number of tensors") {
  for (const std::size_t tensors : {2U, 300U}) {
    test::on_threads(2, [&](ddp::World& world) {
      Model model{std::vector<std::size_t>(tensors, 5)};
      Trainer trainer{model, world};
      for (int full_check = 0; full_check < 2; ++full_check) trainer.step();
      const cuda_model::Counts before = cuda_model::counts();
      CHECK(trainer.step([](ddp::Backward&) { return ddp::Loss{.count = 1}; }).updated);
      CHECK(cuda_model::counts().launches - before.launches == 10);
      CHECK(cuda_model::counts().host_waits - before.host_waits == 1);
      CHECK(cuda_model::counts().allocations == before.allocations);
    });
  }
}

/// Moves to one bucket after a step, and starts counting then.
struct MergedLater {
  using Role = ddp::role::BucketPolicy;

  static std::int64_t learning_steps() { return 2; }
  static ddp::BucketPlan plan(const ddp::BucketContext& context) {
    if (!context.cost) return ddp::BucketPerTensor::plan(context);
    cuda_model::counts().peak_bytes = 0;
    return ddp::OneBucket::plan(context);
  }
};

TEST_CASE("a move to other buckets needs no second copy of anything on the GPU") {
  test::on_threads(2, [](ddp::World& world) {
    constexpr std::int64_t size = 4096;
    test::Layers<float> model{{size, size}};
    ddp::Trainer<decltype(model), ddp::Nccl, MergedLater> trainer{model, world};
    const auto closure = [](ddp::Backward&) { return ddp::Loss{.count = 1}; };
    trainer.step(closure);
    world.barrier();
    const std::int64_t before = cuda_model::counts().bytes;
    trainer.step(closure);
    if (world.rank() != 0) return;
    CHECK(cuda_model::counts().peak_bytes > before / 2);
    CHECK(cuda_model::counts().peak_bytes < before + 4 * size);
  });
}

TEST_CASE("a job that ends well finalizes NCCL, and leaves nothing behind") {
  const int objects = cuda_model::live_objects();
  const int aborted = cuda_model::aborted_communicators();
  test::on_threads(3, [&](ddp::World& world) {
    Model model{{1, 1}};
    Trainer trainer{model, world};
    trainer.step(model.adding({1, 1}));
    CHECK(cuda_model::live_objects() > objects);
    world.barrier();
  });
  CHECK(cuda_model::live_objects() == objects);
  CHECK(cuda_model::aborted_communicators() == aborted);
}

TEST_CASE("the end of a communicator does not wait for a peer that keeps its own") {
  const int objects = cuda_model::live_objects();
  test::on_threads(2, [](ddp::World& world) {
    std::optional<ddp::Nccl> nccl{std::in_place, world};
    if (world.rank() == 0) nccl.reset();
    CHECK(world.sum(1) == 2);
  });
  while (cuda_model::live_objects() > objects) std::this_thread::yield();  // In the background.
}

/// Three ranks step twice, with `trouble` on rank 1 in between. All must throw and abort.
void check_trouble(std::chrono::seconds busy_timeout,
                   const std::function<void(ddp::World&)>& trouble, Parts parts,
                   bool keeps_values = true) {
  const int objects = cuda_model::live_objects();
  const int aborted = cuda_model::aborted_communicators();
  std::latch stepped{3};
  ddp::launch_threads({.ranks = 3, .busy_timeout = busy_timeout}, [&](ddp::World& world) {
    ddp::select_gpu(world);
    Model model{{2, 2}};
    Trainer trainer{model, world, ddp::SizedBuckets{.bytes = 1}};
    trainer.step(model.adding({1, 1, 1, 1}));
    const std::vector<float> values = model.values();
    stepped.arrive_and_wait();
    const std::string error = error_of([&] {
      trainer.step([&](ddp::Backward& /*pass*/) {
        if (world.rank() == 1) trouble(world);
        return ddp::Loss{.count = 1};
      });
      world.barrier();  // Another rank's sums may have been sound.
    });
    check_mentions(error, parts);
    CHECK(error_of([&] { trainer.step(); }) == error);
    if (keeps_values) CHECK(model.values() == values);
    if (world.rank() == 1) CHECK(trainer.steps() == 1);
  });
  CHECK(cuda_model::aborted_communicators() == aborted + 3);
  CHECK(cuda_model::live_objects() == objects);
}

auto injecting(NcclFailure failure) {
  return [=](ddp::World& /*world*/) { cuda_model::inject(failure, 1); };
}

TEST_CASE("an error of NCCL fails every rank, and an aborted sum changes no value") {
  check_trouble(60s, injecting(NcclFailure::refusal),
                {"rank 1 failed: NCCL: CUDA error", "details"});
  check_trouble(60s, injecting(NcclFailure::broken_link), {"rank 1 failed: NCCL: system error"});
}

TEST_CASE("a failure of the network does not blame the rank that sees it") {
  check_trouble(60s, injecting(NcclFailure::remote_failure),
                {"the network or a peer has failed, as seen from rank 1: NCCL: remote error"});
}

TEST_CASE("an abort makes no call of CUDA first, which could block behind the collective") {
  test::on_threads(1, [](ddp::World& world) {
    ddp::detail::NcclHandle handle;
    handle.open(ddp::detail::agree_on_nccl_id(world), 0, 1);
    const int selections = cuda_model::device_selections();
    const int aborted = cuda_model::aborted_communicators();
    handle.abort();
    CHECK(cuda_model::aborted_communicators() == aborted + 1);
    CHECK(cuda_model::device_selections() == selections);
  });
}

TEST_CASE("a step whose sum ended with an error is not reported good") {
  check_trouble(60s, injecting(NcclFailure::corruption), {"rank 1 failed: NCCL: internal error"},
                false);
}

TEST_CASE("a collective that never ends meets the deadline") {
  check_trouble(1s, injecting(NcclFailure::silence), {"has waited 1 s"});
}

TEST_CASE("a rank whose GPU or whose closure is stuck is named") {
  const auto has_failed = [](ddp::World& world) {
    return ddp::detail::supervisor_of(world).abort_state().is_aborted();
  };
  check_trouble(
      1s,
      [&](ddp::World& world) { cuda_model::stall(nullptr, [&] { return !has_failed(world); }); },
      {"1 s", "rank 1"});
  check_trouble(1s,
                [&](ddp::World& world) {
                  while (!has_failed(world)) std::this_thread::sleep_for(1ms);
                },
                {"for rank 1, which is alive but busy"});
}

TEST_CASE("a program that is blocked in CUDA behind a collective is set free") {
  for (const NcclFailure failure : {NcclFailure::broken_link, NcclFailure::silence}) {
    ddp::launch_threads({.ranks = 2, .busy_timeout = 1s}, [&](ddp::World& world) {
      ddp::Nccl nccl{world};
      const test::Array<float> data{4};
      if (world.rank() == 1) cuda_model::inject(failure, 1);
      const std::string error = error_of([&] {
        nccl.all_reduce(data.view());
        cudaDeviceSynchronize();
        nccl.throw_if_failed();
      });
      check_mentions(error,
                     {failure == NcclFailure::silence ? "has waited 1 s" : "rank 1 failed: NCCL"});
    });
  }
}

TEST_CASE("a communicator that is idle for longer than the deadline is left alone") {
  ddp::launch_threads({.ranks = 1, .busy_timeout = 200ms}, [](ddp::World& world) {
    ddp::Nccl nccl{world};
    const test::Array<float> data{4};
    nccl.all_reduce(data.view());
    std::this_thread::sleep_for(1400ms);
    CHECK(error_of([&] { nccl.wait(); }) == "no error");
  });
}

TEST_CASE("an initialisation that fails or hangs fails every rank") {
  cuda_model::inject(NcclFailure::refusal, 1);
  test::check_all_throw(2, [](ddp::World& world) { ddp::Nccl{world}; }, {"rank 1 failed: NCCL"});
  cuda_model::inject(NcclFailure::silence, 1);
  test::check_all_throw(2, [](ddp::World& world) { ddp::Nccl{world, {.init_timeout = 100ms}}; },
                        {"could not connect NCCL in 0.1 s"});
}

TEST_CASE("a lack of device memory says how much was asked for") {
  test::check_all_throw(
      1, [](ddp::World& world) { static_cast<void>(ddp::Nccl{world}.allocate(1L << 40)); },
      {"allocate 1099511627776 bytes on GPU 0", "cudaErrorMemoryAllocation"});
}

/// Stands in for a framework that has a block in its cache, while CUDA refuses any more.
std::shared_ptr<std::byte> take_cached_block(std::size_t /*bytes*/, int /*gpu*/) {
  void* start = nullptr;
  cudaMalloc(&start, sizeof(float));
  return {static_cast<std::byte*>(start), cudaFree};
}

TEST_CASE("when CUDA has no memory left, a framework's cache serves, zeroed and given back") {
  const int objects = cuda_model::live_objects();
  ddp::detail::framework_allocator() = take_cached_block;
  cuda_model::refuse_next_allocation();
  {
    const test::Array<float> array{1};
    CHECK(test::read(array.span()) == std::vector<float>{0});
    CHECK(cuda_model::live_objects() == objects + 1);
  }
  ddp::detail::framework_allocator() = nullptr;
  CHECK(cuda_model::live_objects() == objects);
}

}  // namespace
