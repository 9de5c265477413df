#pragma once

#include <Eigen/Core>

#include "ddp/ddp.hpp"
#include "ddp/eigen.hpp"
#include "ddp/scaling.hpp"
#include "ddp/testing.hpp"

namespace test {

struct Point {
  Eigen::Vector2f x{0, 0}, dx{0, 0};
  void visit_parameters(auto&& visit) { visit("x", x, dx); }
};

/// A backward pass in a file of its own.
ddp::Loss backward(Point& point, ddp::Backward& pass);

void step_elsewhere(ddp::Trainer<Point, ddp::Sgd>& trainer, Point& point);

}  // namespace test
