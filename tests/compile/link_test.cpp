#include <doctest/doctest.h>

#include "tests/compile/link_other.hpp"

TEST_CASE("two files that include everything link, and share a trainer") {
  ddp::launch_threads(2, [](ddp::World& world) {
    test::Point point;
    ddp::Trainer trainer{point, world, ddp::Sgd{.lr = 1}};
    trainer.step([&](ddp::Backward& pass) { return backward(point, pass); });
    step_elsewhere(trainer, point);
    CHECK(point.x[1] == -2);
  });
}
