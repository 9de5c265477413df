// This program initializes MPI itself, and reduces the gradients with it. Run it as
// `mpirun -n 2 mpi`.
#include <cmath>
#include <iostream>

#include <ddp/mpi.hpp>

namespace {

struct Model {
  ddp::Parameter<float> w{{1}};
  void visit_parameters(auto&& visit) { visit("w", w); }
};

/// Each rank pulls the weight toward its own number, so the weight converges to their mean.
bool train(ddp::World& world) {
  Model model;
  ddp::Trainer<Model, ddp::Mpi, ddp::Sgd> trainer{model, world, ddp::Sgd{.lr = 0.5}};
  while (trainer.steps() < 30) {
    trainer.step([&](ddp::Backward&) {
      const float error = model.w.value()[0] - static_cast<float>(world.rank());
      model.w.grad()[0] += error;
      return ddp::Loss{.sum = error * error / 2, .count = 1};
    });
  }
  if (world.rank() == 0) std::cout << "w = " << model.w.value()[0] << '\n';
  return std::abs(model.w.value()[0] - (world.size() - 1) / 2.0) < 1e-3;
}

}  // namespace

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  const int status = ddp::launch(1, [](ddp::World& world) { return train(world) ? 0 : 1; });
  if (status != 0) MPI_Abort(MPI_COMM_WORLD, status);
  MPI_Finalize();
  return status;
}
