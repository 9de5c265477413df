// The model's own tests: each seeded fault must be caught, beside a program without it that passes.
#include <array>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <numeric>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <cuda_runtime_api.h>
#include <doctest/doctest.h>
#include <nccl.h>

#include "tests/cuda/model/control.hpp"
#include "tests/cuda/platform.hpp"
#include "tests/cuda/seeded_kernels.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"

namespace {

using Floats = std::vector<float>;
using ddp::detail::GpuEvent;

void set_variable(const char* name, const std::string& value) {
  ::setenv(name, value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
}

/// All that `body` makes its processes print, and "wrong" if it returns false.
std::string outcome(const std::function<bool(ddp::World&)>& body, int ranks = 1,
                    const char* schedule = "1") {
  return test::on_processes({.ranks = ranks, .grace = std::chrono::milliseconds{100}},
                            [&](ddp::World& world) {
                              set_variable("CUDA_MODEL_SCHEDULE", schedule);
                              ddp::detail::use_gpu(world.rank());
                              if (!body(world)) std::cerr << "wrong";
                              return 0;
                            })
      .errors;
}

enum class Slip : std::uint8_t {
  none,
  communication_does_not_wait,
  compute_does_not_wait,
  event_not_recorded,
  event_recorded_in_progress,
  call_in_progress,
  unequal_counts,
  shifted_in_place,
  no_finalize,
  use_after_abort,
};

/// A kernel, an all-reduce on another stream, and a kernel again, on two ranks.
bool kernel_sum_kernel(ddp::World& world, Slip slip) {
  ncclComm_t nccl = nullptr;
  const auto complete = [&] {
    for (ncclResult_t state = ncclInProgress; state == ncclInProgress;)
      ncclCommGetAsyncError(nccl, &state);
  };
  ncclUniqueId id{};
  if (world.rank() == 0) ncclGetUniqueId(&id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclCommInitRankConfig(&nccl, 2, world.broadcast(id), world.rank(), &config);
  complete();

  const test::Array<float> array{5};
  float* data = array.span().data();
  const auto compute = test::make_stream();
  const auto lane = ddp::detail::make_urgent_stream();
  const GpuEvent ready, reduced;
  const auto all_reduce = [&] {
    const std::size_t count = slip == Slip::unequal_counts && world.rank() == 1 ? 3 : 4;
    ncclAllReduce(data, data + (slip == Slip::shifted_in_place ? 1 : 0), count, ncclFloat32,
                  ncclSum, nccl, lane.get());
  };

  test::increment(data, 4, compute.get());
  if (slip != Slip::event_not_recorded) ready.record(compute.get());
  if (slip != Slip::communication_does_not_wait) ready.precede(lane.get());
  all_reduce();
  if (slip == Slip::call_in_progress) all_reduce();
  if (slip != Slip::event_recorded_in_progress) complete();
  reduced.record(lane.get());
  complete();
  if (slip != Slip::compute_does_not_wait) reduced.precede(compute.get());
  test::increment(data, 4, compute.get());
  ddp::detail::await_gpu();

  if (slip == Slip::use_after_abort) ncclCommAbort(nccl);
  if (slip != Slip::no_finalize) ncclCommFinalize(nccl);
  complete();
  ncclCommDestroy(nccl);
  return test::read(array.span()) == Floats{3, 3, 3, 3, 0};
}

std::string outcome_of(Slip slip, const char* schedule = "1") {
  return outcome([&](ddp::World& world) { return kernel_sum_kernel(world, slip); }, 2, schedule);
}

TEST_CASE("a missing wait or record is a race under every schedule") {
  for (const char* schedule : {"eager", "compute_first", "communication_first", "7"}) {
    CAPTURE(schedule);
    CHECK(outcome_of(Slip::none, schedule).empty());
    for (const Slip slip : {Slip::communication_does_not_wait, Slip::compute_does_not_wait,
                            Slip::event_not_recorded, Slip::event_recorded_in_progress}) {
      test::check_mentions(outcome_of(slip, schedule), {"races with another stream"});
    }
  }
}

/// Makes one call on each of two communicators, as threads of one process.
std::string outcome_of_two_calls(bool swaps_on_rank_1, bool has_two_streams) {
  return outcome([&](ddp::World& /*process*/) {
    test::on_threads(2, [&](ddp::World& world) {
      std::array<ncclComm_t, 2> communicators{};
      const auto complete = [](ncclComm_t nccl) {
        for (ncclResult_t state = ncclInProgress; state == ncclInProgress;)
          ncclCommGetAsyncError(nccl, &state);
      };
      for (ncclComm_t& nccl : communicators) {
        ncclUniqueId id{};
        if (world.rank() == 0) ncclGetUniqueId(&id);
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        ncclCommInitRankConfig(&nccl, 2, world.broadcast(id), world.rank(), &config);
      }
      if (swaps_on_rank_1 && world.rank() == 1) std::swap(communicators[0], communicators[1]);
      const test::Array<float> array{2};
      const std::array streams{test::make_stream(), test::make_stream()};
      for (std::size_t i = 0; i < 2; ++i) {
        float* data = &array.span()[i];
        ncclAllReduce(data, data, 1, ncclFloat32, ncclSum, communicators.at(i),
                      streams.at(has_two_streams ? i : 0).get());
        complete(communicators.at(i));
      }
      ddp::detail::await_gpu();
      world.barrier();
      for (ncclComm_t nccl : communicators) ncclCommAbort(nccl);
    });
    return true;
  });
}

TEST_CASE("the collectives of all communicators need one order") {
  CHECK(outcome_of_two_calls(false, false).empty());
  test::check_mentions(outcome_of_two_calls(true, false), {"in different orders"});
  test::check_mentions(outcome_of_two_calls(false, true),
                       {"nothing orders the collectives of two"});
}

TEST_CASE("a misuse of NCCL is a fault") {
  test::check_mentions(outcome_of(Slip::unequal_counts), {"collectives differ"});
  test::check_mentions(outcome_of(Slip::call_in_progress), {"while a call was in progress"});
  test::check_mentions(outcome_of(Slip::shifted_in_place), {"overlap"});
  test::check_mentions(outcome_of(Slip::no_finalize), {"before it was finalized"});
  test::check_mentions(outcome_of(Slip::use_after_abort), {"after its abort"});
}

/// Runs `kernel` on 64 numbers, which it must leave with `last` at the end.
std::string outcome_on_numbers(const std::function<void(float*)>& kernel, float last,
                               const char* schedule = "1") {
  return outcome(
      [&](ddp::World& /*world*/) {
        Floats numbers(64);
        std::iota(numbers.begin(), numbers.end(), 0.0F);
        const test::Array<float> array{numbers};
        kernel(array.span().data());
        return test::read(array.span()).back() == last;
      },
      1, schedule);
}

TEST_CASE("an overrun by one element, a misaligned access and an unknown instruction are faults") {
  CHECK(outcome_on_numbers([](float* x) { test::increment(x, 64, nullptr); }, 64).empty());
  test::check_mentions(outcome_on_numbers([](float* x) { test::increment(x, 65, nullptr); }, 64),
                       {"increment_kernel", "out of bounds"});
  CHECK(outcome_on_numbers([](float* x) { test::copy_four(x + 4, x + 60, nullptr); }, 7).empty());
  test::check_mentions(
      outcome_on_numbers([](float* x) { test::copy_four(x + 2, x + 60, nullptr); }, 5),
      {"misaligned"});
  test::check_mentions(outcome_on_numbers([](float* x) { test::take_sine(x, nullptr); }, 63),
                       {"not modelled: sin"});
}

TEST_CASE("a missing barrier gives wrong numbers in one of the two orders of the warps") {
  const auto shift = [](bool has_barrier, const char* schedule) {
    return outcome_on_numbers([&](float* x) { test::shift_by_a_warp(x, has_barrier, nullptr); }, 31,
                              schedule);
  };
  CHECK(shift(true, "compute_first") + shift(true, "communication_first") == "");
  CHECK(shift(false, "compute_first") + shift(false, "communication_first") == "wrong");
}

TEST_CASE("new memory holds NaNs, and a plain memset races with a non-blocking stream") {
  const auto allocate = [] {
    void* start = nullptr;
    cudaMalloc(&start, sizeof(float));
    return std::span{static_cast<float*>(start), 1};
  };
  CHECK(outcome([&](ddp::World&) { return std::isnan(test::read(allocate())[0]); }).empty());
  const std::string errors = outcome([&](ddp::World&) {
    const std::span<float> number = allocate();
    cudaMemset(number.data(), 0, sizeof(float));
    test::increment(number.data(), 1, test::make_stream().get());
    return cudaDeviceSynchronize() == cudaSuccess;
  });
  test::check_mentions(errors, {"races with another stream"});
}

// These are about the library, but need a machine that only the model can make.

TEST_CASE("a GPU that is stuck for good ends the job, and is named") {
  using namespace std::chrono_literals;
  const test::JobResult job = test::on_processes(
      {.timeout = 200ms, .busy_timeout = 200ms, .grace = 100ms}, [](ddp::World& world) {
        const auto gpu =
            ddp::detail::make_cuda_backend<float, float>({&ddp::detail::supervisor_of(world)});
        cuda_model::stall(nullptr, [] { return true; });
        gpu->await_communication();
        gpu->synchronize();
        return 0;
      });
  test::check_mentions(job.errors, {"the GPU of rank 0 has not finished its own work in 0.2 s"});
}

TEST_CASE("ranks that each see one GPU of their own take it") {
  const test::JobResult job = test::on_processes({.ranks = 3}, [](ddp::World& world) {
    set_variable("CUDA_MODEL_GPUS", "1");
    set_variable("CUDA_MODEL_FIRST_GPU", std::to_string(world.rank()));
    const ddp::Nccl nccl{world};
    return ddp::detail::current_gpu();
  });
  CHECK_MESSAGE(job.status == 0, job.errors);
}

TEST_CASE("ranks that see the same one GPU, or none, get a clear error") {
  const auto errors_with = [](const char* gpus) {
    return test::on_processes({.ranks = 2},
                              [&](ddp::World& world) {
                                set_variable("CUDA_MODEL_GPUS", gpus);
                                return ddp::select_gpu(world);
                              })
        .errors;
  };
  test::check_mentions(errors_with("1"), {"each of the 2 ranks", "but 1 is visible"});
  test::check_mentions(errors_with("0"), {"cannot find a GPU"});
}

TEST_CASE("ranks take GPUs by their place among those that see the same ones") {
  using ddp::detail::assign_gpus;
  using Gpus = std::vector<ddp::detail::GpuUuid>;
  using Numbers = std::vector<int>;
  const Gpus ab{{'a'}, {'b'}};
  const Gpus cd{{'c'}, {'d'}};
  CHECK(assign_gpus({{ab}, {cd}, {ab}, {cd}}) == Numbers{0, 0, 1, 1});
  CHECK(assign_gpus({{ab}, {Gpus{{'b'}, {'a'}}}}) == Numbers{0, 0});
  CHECK(assign_gpus({{ab}, {Gpus{{'a'}}}}) == Numbers{1, 0});
  CHECK(assign_gpus({{ab}, {ab, 0}}) == Numbers{1, 0});
  CHECK(assign_gpus({{ab, -1, "x"}, {ab, -1, "y"}, {ab, -1, "z"}}) == Numbers{0, 1, 0});
  test::check_mentions(test::error_of([&] { assign_gpus({{ab}, {cd}, {ab}, {ab}}); }),
                       {"each of the 3 ranks", "but 2 are visible"});
}

/// Makes each rank look as it does in a container of its own: alone on a machine of one host name.
void put_in_containers(ddp::World& world) {
  // NOLINTNEXTLINE(*-const-cast): only this test changes a topology.
  auto& topology = const_cast<ddp::detail::Topology&>(ddp::detail::supervisor_of(world).topology());
  std::iota(topology.machines.begin(), topology.machines.end(), 0);
  topology.hosts.assign(topology.machines.size(), "node");
}

TEST_CASE("ranks in separate containers get different GPUs, also if a group asks first") {
  for (const bool asks_in_group : {false, true}) {
    const test::JobResult job = test::on_processes({.ranks = 4}, [&](ddp::World& world) {
      ddp::World pair = world.split(world.rank() % 2, -world.rank());
      put_in_containers(world);
      const int gpu = ddp::select_gpu(asks_in_group ? pair : world);
      const bool stays = ddp::select_gpu(pair) == gpu && ddp::select_gpu(world) == gpu;
      return world.local_rank() == 0 && gpu == world.rank() && stays ? 0 : 1;
    });
    CHECK_MESSAGE(job.status == 0, job.errors);
  }
}

/// What a job prints that builds an `Nccl` with a variable set, and whose rank 0 meets `failure`.
std::string errors_of_nccl(const char* variable, const char* value,
                           cuda_model::NcclFailure failure) {
  return outcome([&](ddp::World& world) {
    set_variable(variable, value);
    cuda_model::inject(failure, 0);
    const ddp::Nccl nccl{world};
    return true;
  });
}

TEST_CASE("an NCCL that is too old is refused") {
  const auto errors_with = [](const char* version) {
    return errors_of_nccl("CUDA_MODEL_NCCL_VERSION", version, cuda_model::NcclFailure::none);
  };
  test::check_mentions(errors_with("22602"), {"needs NCCL 2.27 or newer", "22602"});
  CHECK(errors_with("22703").empty());
}

TEST_CASE("NCCL's errors for hidden GPUs and for a small /dev/shm come with their cures") {
  const auto errors_with = [](const char* details) {
    return errors_of_nccl("CUDA_MODEL_NCCL_DETAILS", details, cuda_model::NcclFailure::refusal);
  };
  test::check_mentions(errors_with("Cuda failure 101 'invalid device ordinal'"),
                       {"--gpus-per-task; use --gpus-per-node"});
  test::check_mentions(errors_with("Error while creating shared memory segment /dev/shm/nccl-x"),
                       {"--shm-size"});
}

TEST_CASE("a process that exits while NCCL still waits for a peer keeps its status") {
  for (const bool does_peer_end : {true, false}) {
    const test::JobResult job = test::on_processes({}, [&](ddp::World& world) {
      const ncclUniqueId id = ddp::detail::agree_on_nccl_id(world);
      ddp::detail::NcclHandle own;
      ddp::detail::NcclHandle peer;
      own.open(id, 0, 2);
      ddp::detail::use_gpu(1);
      peer.open(id, 1, 2);
      while (own.state() == ncclInProgress || peer.state() == ncclInProgress) {
      }
      own.close();
      std::thread{[&] {
        std::this_thread::sleep_for(std::chrono::milliseconds{200});
        if (does_peer_end) peer.abort();
      }}.detach();
      std::exit(7);  // NOLINT(concurrency-mt-unsafe): that is what is tested.
      return 0;
    });
    CHECK_MESSAGE(job.status == 7, job.errors);
  }
}

}  // namespace
