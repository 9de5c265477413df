#include "tests/compile/link_other.hpp"

namespace test {

ddp::Loss backward(Point& point, ddp::Backward& pass) {
  point.dx[1] += 1;
  pass.ready(point.dx);
  return {.count = 1};
}

void step_elsewhere(ddp::Trainer<Point, ddp::Sgd>& trainer, Point& point) {
  trainer.step([&](ddp::Backward& pass) { return backward(point, pass); });
}

}  // namespace test
