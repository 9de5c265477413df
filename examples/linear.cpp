// Fits y = x1 + ... + x8 on four processes, with a model written in Eigen.
#include <iostream>

#include <ddp/ddp.hpp>
#include <ddp/eigen.hpp>

struct Linear {
  Eigen::RowVectorXf w = Eigen::RowVectorXf::Zero(8), dw = w;
  void visit_parameters(auto&& visit) { visit("w", w, dw); }
};

int main() {
  const Eigen::MatrixXf x = Eigen::MatrixXf::Random(8, 256);
  const Eigen::RowVectorXf y = x.colwise().sum();
  return ddp::launch(4, [&](ddp::World& world) {
    Linear model;
    ddp::Trainer trainer{model, world, ddp::AdamW{.lr = 0.05}, ddp::ClipNorm{1.0}};
    ddp::Sampler sampler{world, {.samples = x.cols(), .global_batch = 32}};
    while (trainer.steps() < 500) {
      const auto ids = sampler.next();
      trainer.step([&](ddp::Backward& pass) {
        const Eigen::RowVectorXf error = model.w * x(Eigen::all, ids) - y(ids);
        model.dw += error * x(Eigen::all, ids).transpose();
        pass.ready(model.dw);  // Optional: this gradient may travel now.
        return ddp::Loss{.sum = error.squaredNorm() / 2, .count = ids.size()};
      });
    }
    if (world.rank() == 0) std::cout << "w = " << model.w << '\n';
    return model.w.isOnes(0.01F) ? 0 : 1;
  });
}
