// Every rank of a real MPI job runs one of these suites: see run.sh.
#include "ddp/mpi.hpp"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/testing.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/collectives.hpp"
#include "tests/support/layers.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/split_model.hpp"
#include "tests/support/staged_model.hpp"

namespace {

/// Takes the routes of arrays that are too long for an `int`.
struct InSmallPieces : ddp::detail::HostCollectives {
  explicit InSmallPieces(ddp::World& world)
      : HostCollectives{world, "Mpi", ddp::detail::make_transport<ddp::detail::MpiTransport<256>>} {
  }
};

/// Notes its buckets, and the thread that they come on.
struct Watched : ddp::Mpi {
  using Mpi::Mpi;

  void reduce_bucket(const ddp::GradientBucket<float>& bucket) {
    all_reduce(bucket.gradients);
    thread = std::this_thread::get_id();
    ++buckets;
  }

  std::thread::id thread;
  std::atomic<int> buckets = 0;
};

/// The values after three steps, in each of which one rank has no data.
template <class Communicator, class Stage>
std::vector<double> train(ddp::World& world) {
  test::Layers<float> model{{40, 3, 0, 300, 1, 17}, world.rank()};
  ddp::Trainer<decltype(model), Communicator, Stage> trainer{model, world,
                                                             ddp::SizedBuckets{.bytes = 64}};
  std::vector<double> seen;
  for (int step = 0; step < 3; ++step) {
    const auto closure = [&](ddp::Backward& pass) {
      return model.pass(10 * step + world.rank(), pass, seen);
    };
    step == world.rank() ? trainer.step() : trainer.step(closure);
  }
  return trainer.with_values([&] { return model.values(); });
}

void check_training(ddp::World& world) {
  const std::vector<double> expected = train<ddp::Host, ddp::Replicated>(world);
  CHECK(train<ddp::Mpi, ddp::Replicated>(world) == expected);
  CHECK(train<ddp::Mpi, ddp::Zero3>(world) == expected);
}

TEST_SUITE_BEGIN("started by ddp");

TEST_CASE_TEMPLATE("every call, type and route", Communicator, ddp::Mpi, InSmallPieces) {
  ddp::World world = ddp::World::from_environment();
  Communicator mpi{world};
  for (const std::size_t size : {0U, 1U, 37U, 1001U}) {
    std::vector<float> floats(size);
    std::vector<std::int64_t> integers(size);
    test::check_collectives(mpi, world, std::span{floats});
    test::check_collectives(mpi, world, std::span{integers});
    test::check_sends(mpi, world, size);
  }
  std::vector<ddp::bfloat16> brains(301, world.rank() + 0.5);
  std::vector<ddp::float16> halves(301, world.rank() + 0.5);
  mpi.all_reduce(brains);
  mpi.all_reduce(halves);
  CHECK(test::same_bits(brains, std::vector<ddp::bfloat16>(301, 4.5)));
  CHECK(test::same_bits(halves, std::vector<ddp::float16>(301, 4.5)));
}

TEST_CASE("a trainer gets the results of Host, in the world and in its groups") {
  ddp::World world = ddp::World::from_environment();
  check_training(world);
  ddp::World group = world.split(world.rank() % 2, -world.rank());
  check_training(group);
}

TEST_CASE("Mpi conforms") {
  ddp::World world = ddp::World::from_environment();
  const auto make = [&] { return ddp::Mpi{world}; };
  CHECK(test::error_of([&] { ddp::testing::check_policy(world, make); }) == "no error");
}

TEST_CASE("a bucket is reduced while its closure is still running") {
  ddp::World world = ddp::World::from_environment();
  test::Layers<float> model{{1'000'000}};
  ddp::Trainer<decltype(model), Watched, ddp::BucketPerTensor> trainer{model, world};
  trainer.step([&](ddp::Backward& pass) {
    model.gain.grad()[0] = 1;
    pass.ready(model.gain);
    while (trainer.communicator().buckets == 0) std::this_thread::yield();
    return ddp::Loss{.count = 1};
  });
  CHECK(trainer.communicator().thread != std::this_thread::get_id());
}

TEST_SUITE_END();

TEST_CASE("MPI is called only on its thread, and stays the program's" *
          doctest::test_suite("started for one thread")) {
  MPI_Init(nullptr, nullptr);
  ddp::World world = ddp::World::from_environment();
  int unrelated = 0;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&unrelated, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
  check_training(world);
  test::Layers<float> model{{10}};
  ddp::Trainer<decltype(model), Watched> trainer{model, world};
  trainer.step();
  CHECK(trainer.communicator().thread == std::this_thread::get_id());
  test::check_sends(trainer.communicator(), world, 1);

  const int seven = 7;
  MPI_Send(&seven, 1, MPI_INT, world.rank(), 0, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(unrelated == 7);
  CHECK(MPI_Finalize() == MPI_SUCCESS);  // Before the trainer's end.
  test::check_mentions(test::error_of([&] { ddp::Mpi{world}; }), {"after MPI_Finalize"});
}

TEST_CASE("a split model trains as an unsplit one does" * doctest::test_suite("on a mesh")) {
  ddp::World world = ddp::World::from_environment();
  const auto weights_at = [&](int tensor) {
    const ddp::Mesh mesh{world, {.tensor = tensor}};
    test::SplitModel<double, ddp::Mpi> model{mesh};
    ddp::Trainer trainer{model,
                         mesh,
                         ddp::Mpi{mesh.data()},
                         ddp::Fp64{},
                         ddp::Sgd{.lr = 0.1},
                         ddp::ClipNorm{0.1},
                         ddp::Zero1{}};
    while (trainer.steps() < 3) {
      test::reduce_ragged(trainer, model, mesh);
      trainer.step();
    }
    return test::whole_weights(model, mesh);
  };
  const test::Numbers expected = weights_at(1);
  CHECK(test::distance(weights_at(2), expected) < 1e-10);
  CHECK(test::distance(weights_at(4), expected) < 1e-10);
}

TEST_CASE("a pipeline trains as one stage does" * doctest::test_suite("on a mesh")) {
  ddp::World world = ddp::World::from_environment();
  const auto weights_on = [&](const ddp::MeshOptions& options) {
    const ddp::Mesh mesh{world, options};
    test::StagedModel<double, ddp::Mpi> model{mesh};
    ddp::Trainer trainer{model,
                         mesh,
                         ddp::Mpi{mesh.data()},
                         ddp::Fp64{},
                         ddp::Sgd{.lr = 0.1},
                         ddp::ClipNorm{0.1},
                         ddp::Zero1{}};
    while (trainer.steps() < 3) {
      const std::vector<std::size_t> samples = test::ragged_samples(trainer.steps(), mesh);
      trainer.step(samples.size(), model.on(samples));
    }
    return model.whole_weights();
  };
  const test::Numbers expected = weights_on({});
  CHECK(test::distance(weights_on({.pipeline = 2, .stages = 4}), expected) < 1e-10);
  CHECK(test::distance(weights_on({.tensor = 2, .pipeline = 2}), expected) < 1e-10);
}

TEST_CASE("ranks that MPI does not know are refused" * doctest::test_suite("without mpirun")) {
  test::check_all_throw(2, [](ddp::World& world) { ddp::Mpi{world}; },
                        {"ddp::Mpi needs a job from the mpirun or srun"});
}

TEST_CASE("the others wait for a bucket that never comes" * doctest::test_suite("a rank fails")) {
  ddp::World world = ddp::World::from_environment();
  test::Layers<float> model{{1000}};
  ddp::Trainer<decltype(model), ddp::Mpi, ddp::BucketPerTensor> trainer{model, world};
  const std::string error = test::error_of([&] {
    trainer.step([&](ddp::Backward& pass) {
      if (world.rank() != 1) pass.ready(model.gain);
      world.barrier();
      if (world.rank() == 1) throw ddp::Error{"no luck"};
      return ddp::Loss{.count = 1};
    });
  });
  std::cout << ddp::detail::concat("rank ", world.rank(), " heard: ", error, "\n") << std::flush;
  // The first process to end makes mpirun kill the others.
  std::ofstream{"out/" + std::to_string(world.rank())}.close();
  while (std::distance(std::filesystem::directory_iterator{"out"}, {}) < world.size())
    std::this_thread::yield();
}

TEST_CASE("a process that exits does not wait for MPI" * doctest::test_suite("a rank exits")) {
  ddp::World world = ddp::World::from_environment();
  const ddp::Mpi mpi{world};
  if (world.rank() == 1) std::exit(3);  // NOLINT(concurrency-mt-unsafe)
  test::check_mentions(test::error_of([&] { world.barrier(); }), {"rank 1", "died"});
}

TEST_CASE("the last of 2^31 + 5 elements is summed" * doctest::test_suite("huge")) {
  ddp::World world = ddp::World::from_environment();
  ddp::Mpi mpi{world};
  std::vector<ddp::float16> data((std::size_t{1} << 31U) + 5, 1);
  data.back() = 5 + world.rank();
  mpi.all_reduce(data);
  CHECK(float{data.back()} == 11);
  CHECK(std::ranges::count_if(data, [](float x) { return x != 2; }) == 1);
}

}  // namespace
