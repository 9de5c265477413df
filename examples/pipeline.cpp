// Fits a network of four layers on two ranks. Each layer is a stage, and each rank holds two.
#include <cmath>
#include <cstdint>
#include <iostream>
#include <map>
#include <string>

#include <Eigen/Core>

#include <ddp/ddp.hpp>
#include <ddp/eigen.hpp>

namespace {

using Eigen::MatrixXf;

constexpr Eigen::Index width = 8;
constexpr Eigen::Index columns = 4;

struct Layer {
  MatrixXf w = MatrixXf::Identity(width, width);
  MatrixXf dw = MatrixXf::Zero(width, width);
};

struct Network {
  explicit Network(const ddp::Mesh& mesh) {
    for (int stage = 0; stage < mesh.stages(); ++stage) {
      if (mesh.holds(stage)) layers[stage] = Layer{};
    }
  }

  void visit_parameters(auto&& visit) {
    for (auto& [stage, layer] : layers) visit("w" + std::to_string(stage), layer.w, layer.dw);
  }

  std::map<int, Layer> layers;
};

MatrixXf inputs_of(std::int64_t micro_batch) {
  return MatrixXf::NullaryExpr(width, columns, [&](Eigen::Index row, Eigen::Index column) {
    return std::sin(static_cast<float>((row + 1) * (micro_batch * columns + column))) / 4;
  });
}

int train(ddp::World& world) {
  const ddp::Mesh mesh{world, {.pipeline = 2, .stages = 4}};
  Network model{mesh};
  ddp::Trainer trainer{model, mesh, ddp::AdamW{.lr = 0.01}, ddp::ZeroBubble{}};

  const auto forward = [&](ddp::Forward& pass) {
    Layer& layer = model.layers.at(pass.stage());
    MatrixXf x = inputs_of(pass.micro_batch());
    const MatrixXf target = x.colwise().reverse();
    if (!pass.is_first()) pass.receive(x);
    const MatrixXf y = (layer.w * x).array().tanh();
    if (pass.is_last()) {
      pass.report({.sum = (y - target).squaredNorm() / 2, .count = columns});
    } else {
      pass.send(y);
    }

    return [&layer, x, y, target](ddp::Backward& back) {
      MatrixXf dy = y - target;
      if (!back.is_last()) back.receive(dy);
      const MatrixXf dz = dy.array() * (1 - y.array().square());
      if (!back.is_first()) back.send(MatrixXf{layer.w.transpose() * dz});
      back.later([&layer, &x, dz] { layer.dw += dz * x.transpose(); });
      back.ready(layer.dw);
    };
  };
  while (trainer.steps() < 500) trainer.step(6, forward);
  const ddp::Loss loss = trainer.evaluate(6, forward);

  if (world.rank() == 0) std::cout << "loss " << loss.sum / loss.count << '\n';
  return loss.sum / loss.count < 1e-3 ? 0 : 1;
}

}  // namespace

int main() { return ddp::launch({.ranks = 2}, train); }
