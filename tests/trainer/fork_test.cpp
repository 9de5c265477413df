// What a process that a rank forks may do with the rank's objects.
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <fstream>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/child.hpp"
#include "tests/support/files.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using Model = test::Tensors<>;
constexpr std::size_t size = 1000;
constexpr ddp::Sgd sgd{.lr = 1};

/// Takes 1 from each value.
void descend(auto& trainer, Model& model) {
  trainer.step(model.adding(std::vector<float>(size, 1)));
}

bool are_all(float expected, const std::vector<float>& values) {
  return std::ranges::all_of(values, [&](float x) { return x == expected; });
}

TEST_CASE("a child cannot take the place of its rank, and the job goes on") {
  const test::Scratch scratch;
  const test::JobResult job = test::on_processes({.ranks = 2}, [&](ddp::World& world) {
    Model model{{size}, /*only_parameters=*/true};
    ddp::Trainer trainer{model, world, sgd};
    ddp::Host peers{world};
    ddp::Sampler sampler{world, {.samples = 8, .global_batch = 2}};
    ddp::Loader loader{sampler, [](const auto& ids) { return ids.size(); }};
    descend(trainer, model);
    std::vector<float> array{1};
    const auto is_refused = [](const std::function<void()>& call) {
      return test::succeeds_in_child([&] {
        const std::string error = test::error_of(call);
        if (!error.starts_with("this process was forked from rank 0"))
          throw std::runtime_error{error};
      });
    };
    const std::vector<std::function<void()>> calls{
        [&] { peers.all_reduce(array); },          [&] { peers.send(array, 1); },
        [&] { peers.receive(array, 1); },          [&] { world.barrier(); },
        [&] { descend(trainer, model); },          [&] { trainer.save(scratch / "checkpoint"); },
        [&] { static_cast<void>(loader.next()); },
    };
    if (world.rank() == 0 && !std::ranges::all_of(calls, is_refused)) return 1;
    peers.all_reduce(array);
    descend(trainer, model);
    return are_all(2, array) && are_all(-2, model.values()) ? 0 : 1;
  });
  CHECK_MESSAGE(job.status == 0, job.errors);
}

TEST_CASE("a child reads the weights of Zero3 inside with_values") {
  const test::JobResult job = test::on_processes({.ranks = 2}, [](ddp::World& world) {
    Model model{{size}, /*only_parameters=*/true};
    ddp::Trainer trainer{model, world, sgd, ddp::Zero3{}};
    descend(trainer, model);
    const auto read = [&] { ::_exit(are_all(-1, model.values()) ? 0 : 1); };
    return trainer.with_values([&] { return test::succeeds_in_child(read) ? 0 : 1; });
  });
  CHECK_MESSAGE(job.status == 0, job.errors);
}

TEST_CASE("a child for whose copy there is no memory says so") {
  const test::JobResult job = test::on_processes({.ranks = 2}, [](ddp::World& world) {
    ddp::Host peers{world};
    const ddp::Memory memory = peers.allocate(64 << 20);
    rlim_t mapped_pages = 0;
    std::ifstream{"/proc/self/statm"} >> mapped_pages;
    rlimit usual{};
    ::getrlimit(RLIMIT_AS, &usual);
    const rlimit tight{.rlim_cur = mapped_pages * static_cast<rlim_t>(::getpagesize()) + (32 << 20),
                       .rlim_max = usual.rlim_max};
    ::setrlimit(RLIMIT_AS, &tight);
    const bool has_run = test::succeeds_in_child([] {});
    ::setrlimit(RLIMIT_AS, &usual);
    return has_run ? 0 : 1;
  });
  CHECK(job.status == 0);
  test::check_mentions(job.errors, {"no memory was left for its copy"});
}

}  // namespace
