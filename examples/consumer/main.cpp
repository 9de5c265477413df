// This program uses ddp from a separate project. The files beside it build it in each way that ddp
// supports.
#include <iostream>

#include <ddp/ddp.hpp>
#include <ddp/eigen.hpp>

struct Model {
  Eigen::Vector2f w{0, 0}, dw{0, 0};
  void visit_parameters(auto&& visit) { visit("w", w, dw); }
};

int main() {
  std::cout << "ddp " << DDP_VERSION_MAJOR << '.' << DDP_VERSION_MINOR << '\n';
  return ddp::launch(2, [](ddp::World& world) {
    Model model;
    ddp::Trainer trainer{model, world, ddp::Sgd{.lr = 1}};
    trainer.step([&](ddp::Backward&) {
      model.dw[0] += world.rank() == 0 ? 1.0F : 3.0F;
      return ddp::Loss{.count = 1};
    });
    return model.w[0] == -2 ? 0 : 1;
  });
}
