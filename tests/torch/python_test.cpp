// The run of tests/reference/conv_net.py.
#include <cstdint>
#include <string>
#include <vector>

#include "tests/support/files.hpp"
#include "tests/support/reference.hpp"
#include "tests/torch/support.hpp"

namespace {

namespace nn = torch::nn;

template <class Stage>
struct Run {
  static nn::Sequential make_net(int rank, at::MemoryFormat format) {
    nn::Sequential net{nn::Conv2d{nn::Conv2dOptions{3, 4, 3}.padding(1).bias(false)},
                       nn::BatchNorm2d{4},
                       nn::ReLU{},
                       nn::AvgPool2d{2},
                       nn::Conv2d{nn::Conv2dOptions{4, 2, 3}.bias(false)},
                       nn::BatchNorm2d{2},
                       nn::ReLU{},
                       nn::Flatten{},
                       nn::Linear{8, 3}};
    for (std::int64_t stream = std::int64_t{50} * rank;
         const torch::Tensor& tensor : net->parameters()) {
      const double centre = tensor.dim() == 1 ? 0.75 : 0;
      tensor.detach().copy_(centre + test::noise_tensor(stream++, tensor.sizes()) / 2);
      if (tensor.dim() == 4) tensor.set_data(tensor.detach().contiguous(format));
    }
    return net;
  }

  Run(ddp::World& world, at::MemoryFormat format)
      : rank{world.rank()},
        net{make_net(rank, format)},
        trainer{model, world, ddp::AdamW{.lr = 0.02, .weight_decay = 0.1}, ddp::ClipNorm{1},
                ddp::TunedBuckets{.steps = 2}} {}

  void follow_python_until(std::int64_t steps) {
    while (trainer.steps() < steps) {
      const std::int64_t step = trainer.steps();
      const ddp::StepReport report = trainer.step([&](ddp::Backward& /*pass*/) {
        const torch::Tensor images = test::noise_tensor(100 + 2 * step + rank, {6, 3, 8, 8});
        const torch::Tensor loss = torch::cross_entropy_loss(
            net->forward(images), torch::arange(6) % 3, {}, at::Reduction::Sum);
        loss.backward();
        return ddp::Loss{.sum = loss.item<double>(), .count = 6};
      });
      trainer.broadcast_buffers();
      std::vector<double> found{report.loss, report.grad_norm};
      for (const double x : test::elements_of(net->parameters())) found.push_back(x);
      for (const double x : test::elements_of(net->buffers())) found.push_back(x);
      CAPTURE(step);
      CHECK(test::distance(found, test::reference("conv_net.txt", "step" + std::to_string(step))) <
            1e-4);
    }
  }

  int rank;
  nn::Sequential net;
  ddp::TorchModel model{net};
  ddp::Trainer<ddp::TorchModel, ddp::ClipNorm, ddp::TunedBuckets, Stage> trainer;
};

TEST_CASE_TEMPLATE("a convolutional net with BatchNorm follows Python's DDP, step for step", Stage,
                   ddp::Replicated, ddp::Zero1, ddp::Zero2) {
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    test::on_threads(2, [&](ddp::World& world) {
      Run<Stage> run{world, format};
      run.follow_python_until(10);
      CHECK(run.net->parameters().front().is_contiguous(format));
    });
  }
}

TEST_CASE("a checkpoint goes from channels-last to rows and back") {
  const test::Scratch scratch;
  test::on_threads(2, [&](ddp::World& world) {
    Run<ddp::Zero2> last{world, at::MemoryFormat::ChannelsLast};
    Run<ddp::Replicated> rows{world, at::MemoryFormat::Contiguous};
    last.follow_python_until(3);
    last.trainer.save(scratch / "run");
    rows.trainer.load(scratch / "run");
    rows.follow_python_until(6);
    rows.trainer.save(scratch / "run");
    last.trainer.load(scratch / "run");
    CHECK(last.trainer.steps() == 6);
    last.follow_python_until(10);
  });
}

}  // namespace
