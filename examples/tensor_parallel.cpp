// Fits a network of two layers on four ranks. Pairs of them split its hidden units.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <span>
#include <vector>

#include <Eigen/Core>

#include <ddp/ddp.hpp>
#include <ddp/eigen.hpp>

namespace {

using Eigen::MatrixXf;

struct Mlp {
  explicit Mlp(const ddp::Mesh& mesh) : hidden{mesh, 33}, peers{mesh.tensor()} {}

  void visit_parameters(auto&& visit) {
    visit("up", up, dup, hidden.along(0));
    visit("down", down, ddown, hidden.along(1));
    visit("bias", bias, dbias);
  }

  ddp::Loss backward(const MatrixXf& x, const MatrixXf& target) {
    const MatrixXf h = (up * x).array().tanh();
    MatrixXf y = down * h;
    peers.all_reduce(std::span{y.data(), static_cast<std::size_t>(y.size())});

    const MatrixXf dy = y.colwise() + bias - target;
    dbias += dy.rowwise().sum();
    ddown += dy * h.transpose();
    dup += ((down.transpose() * dy).array() * (1 - h.array().square())).matrix() * x.transpose();
    return {.sum = dy.squaredNorm() / 2, .count = x.cols()};
  }

  ddp::Split hidden;
  ddp::Host peers;
  MatrixXf up = MatrixXf::Zero(hidden.size(), 2), dup = up;
  MatrixXf down = MatrixXf::Zero(1, hidden.size()), ddown = down;
  Eigen::VectorXf bias = Eigen::VectorXf::Zero(1), dbias = bias;
};

/// Gives each weight a number that follows from its place in the unsplit model.
void initialize(Mlp& model) {
  ddp::for_each_parameter(model, [](const ddp::ParameterView<float>& parameter) {
    for (std::int64_t i = 0; float& weight : parameter.value)
      weight = std::sin(static_cast<float>(parameter.whole_index(i++))) / 2;
  });
}

int train(ddp::World& world) {
  const ddp::Mesh mesh{world, {.tensor = 2}};
  Mlp model{mesh};
  initialize(model);
  ddp::Trainer trainer{model, mesh, ddp::AdamW{.lr = 0.01}, ddp::ClipNorm{1.0}, ddp::Zero1{}};
  ddp::Sampler sampler{mesh.data(), {.samples = 64, .global_batch = 64}};

  double loss = 0;
  while (trainer.steps() < 3000) {
    const std::vector<std::int64_t> ids = sampler.next();
    MatrixXf x(2, ids.size());
    for (Eigen::Index column = 0; const std::int64_t id : ids)
      x.col(column++) << static_cast<float>(id % 8) / 8, static_cast<float>(id) / 64;
    const MatrixXf target = x.colwise().prod();
    loss = trainer.step([&](ddp::Backward& /*pass*/) { return model.backward(x, target); }).loss;
  }
  if (world.rank() == 0) std::cout << "loss " << loss << '\n';
  return loss < 1e-3 ? 0 : 1;
}

}  // namespace

int main() { return ddp::launch({.ranks = 4}, train); }
