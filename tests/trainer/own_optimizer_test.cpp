// The optimizers in examples/policies.
#include <string>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "examples/policies/lion.hpp"
#include "tests/support/files.hpp"
#include "tests/support/optimizer_run.hpp"
#include "tests/support/platform.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/staged_lamb.hpp"

namespace {

template <class Optimizer>
void check_across_stages(const std::string& name, const Optimizer& optimizer) {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    test::OptimizerRun<Optimizer> plain{world, name, optimizer};
    test::OptimizerRun<Optimizer, ddp::Fp32, ddp::Zero2> sharded{world, name, optimizer};
    plain.follow_until(3);
    plain.trainer().save(scratch.path());
    plain.finish();
    sharded.trainer().load(scratch.path());
    sharded.finish();
  });
}

TEST_CASE("Lion follows its paper, and gets sharding and checkpoints from the library") {
  check_across_stages("lion.clipped", Lion{.lr = 0.1, .weight_decay = 0.2});
}

TEST_CASE("LAMB follows its paper, and sees whole tensors though sharding cuts through them") {
  for (const char* name : {"lamb.unclipped", "lamb.clipped", "lamb.unused"})
    check_across_stages(name, test::StagedLamb{{.lr = 0.1, .weight_decay = 0.2}});
}

}  // namespace
