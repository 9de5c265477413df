#include <doctest/doctest.h>

#include "tests/compile/link_other.hpp"

#if defined(DDP_SEPARATE_COMPILATION) && !defined(__clang_analyzer__)
#error "this test is of header-only use, so it must not depend on the compiled core"
#endif

TEST_CASE("two header-only files that include everything link, and share a trainer") {
  ddp::launch_threads(2, [](ddp::World& world) {
    test::Point point;
    ddp::Trainer trainer{point, world, ddp::Sgd{.lr = 1}};
    trainer.step([&](ddp::Backward& pass) { return backward(point, pass); });
    step_elsewhere(trainer, point);
    CHECK(point.x[1] == -2);
  });
}
