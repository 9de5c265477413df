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

TEST_CASE("more ranks than GPUs get a clear error") {
  const int count = gpus();
  const test::JobResult job =
      on_processes({.ranks = count + 1}, [](ddp::World& world) { return ddp::select_gpu(world); });
  check_mentions(job.errors, {"each of the " + std::to_string(count + 1) + " ranks",
                              "but " + std::to_string(count)});
}

}  // namespace
