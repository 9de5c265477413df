// Ranks as processes. CUDA does not survive a fork, so this program itself never calls it.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/cuda/platform.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using namespace std::chrono_literals;
using test::check_mentions;
using test::on_processes;

int gpus() {
  return on_processes({}, [](ddp::World&) { return ddp::detail::visible_gpus(); }).status;
}

/// The last rank gets `signal` in a step, while the others' first bucket waits for it. They are
/// then blocked in CUDA, and must still be set free.
std::string errors_after(int signal, int ranks) {
  return on_processes({.ranks = ranks, .timeout = 2s, .grace = 4s},
                      [&](ddp::World& world) {
                        ddp::select_gpu(world);
                        test::Tensors model{{2, 2}};
                        ddp::Trainer<test::Tensors<>, ddp::Nccl> trainer{
                            model, world, ddp::SizedBuckets{.bytes = 1}};
                        trainer.step(model.adding({1, 1, 1, 1}));
                        const std::vector<float> values = model.values();
                        world.barrier();
                        const std::string error = test::error_of([&] {
                          trainer.step([&](ddp::Backward& pass) {
                            pass.ready(model.grad(1));
                            if (world.rank() == ranks - 1) ::kill(::getpid(), signal);
                            pass.ready(model.grad(0));
                            std::this_thread::sleep_for(20ms);
                            cudaDeviceSynchronize();
                            return ddp::Loss{.count = 1};
                          });
                        });
                        std::cerr << (model.values() == values ? "intact: " : "damaged: ") + error +
                                         "\n";
                        return 0;
                      })
      .errors;
}

TEST_CASE("a rank that dies or freezes is named, and the others' values are intact") {
  const int ranks = std::min(gpus(), 3);
  if (ranks < 2) {
    MESSAGE("skipped: NCCL on 2 ranks needs as many GPUs");
    return;
  }
  const std::string last = "intact: rank " + std::to_string(ranks - 1);
  check_mentions(errors_after(SIGKILL, ranks), {last + " died"});
  check_mentions(errors_after(SIGSTOP, ranks), {last + " has been silent"});
}

/// Rank 0 gets `signal` in the third step of its job's first generation.
test::JobResult train_through(int signal, const ddp::LaunchOptions& options) {
  int own_gpu = -1;
  return on_processes(options, [&](ddp::World& world) {
    const int gpu = ddp::select_gpu(world);
    if (own_gpu < 0) own_gpu = gpu;
    test::Tensors model{{2, 2}};
    ddp::Trainer<test::Tensors<>, ddp::Nccl> trainer{
        model, world, ddp::AdamW{.lr = 1, .eps = 0, .weight_decay = 0},
        ddp::SizedBuckets{.bytes = 1}};
    const ddp::LiveState live{trainer};
    std::cerr << "from step " + std::to_string(trainer.steps()) + "\n";
    while (trainer.steps() < 5) {
      trainer.step([&](ddp::Backward& pass) {
        if (world.generation() + world.rank() == 0 && trainer.steps() == 2)
          ::kill(::getpid(), signal);
        return model.adding({1, 1, 1, 1})(pass);
      });
    }
    // With a constant gradient, each of Adam's updates is the rate, if its moments are whole.
    return gpu == own_gpu && test::distance(model.values(), {-5, -5, -5, -5}) < 1e-4 ? 0 : 1;
  });
}

TEST_CASE("an elastic job aborts NCCL and starts it anew, each process on its own GPU") {
  const int ranks = std::min(gpus(), 3);
  if (ranks < 2) {
    MESSAGE("skipped: NCCL on 2 ranks needs as many GPUs");
    return;
  }
  for (const test::JobResult& job :
       {train_through(SIGSTOP, {.ranks = ranks, .timeout = 2s, .min_ranks = 1}),
        train_through(SIGKILL, {.ranks = ranks, .min_ranks = ranks, .replacements = 1})}) {
    CHECK_MESSAGE(job.status == 0, job.errors);
    check_mentions(job.errors, {"rank 0 died", "from step 2"});
  }
}

TEST_CASE("more ranks than GPUs get a clear error") {
  const int count = gpus();
  const test::JobResult job =
      on_processes({.ranks = count + 1}, [](ddp::World& world) { return ddp::select_gpu(world); });
  check_mentions(job.errors, {"each of the " + std::to_string(count + 1) + " ranks",
                              "but " + std::to_string(count)});
}

}  // namespace
