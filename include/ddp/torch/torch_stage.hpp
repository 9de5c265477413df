#pragma once

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ddp/count.hpp"
#include "ddp/error.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/forward.hpp"
#include "ddp/torch/collectives.hpp"
#include "ddp/torch/graph.hpp"
#include "ddp/torch/split_backward.hpp"

namespace ddp {
namespace detail {

/// Ends a stage's graph at a tensor that the stage has received, and keeps its gradient.
class StageInput final : public AutogradNode {
 public:
  explicit StageInput(std::shared_ptr<at::Tensor> gradient) : gradient_{std::move(gradient)} {}
  [[nodiscard]] std::string name() const override { return "ddp::StageInput"; }

 private:
  std::vector<at::Tensor> apply(
      std::vector<at::Tensor>&& gradients) override {  // NOLINT(*-param-not-moved)
    // A program may run a backward pass of its own too, as for an auxiliary loss.
    const at::Tensor& more = gradients.front();
    if (more.defined()) *gradient_ = gradient_->defined() ? *gradient_ + more : more;
    return {};
  }

  std::shared_ptr<at::Tensor> gradient_;
};

/// Goes ahead of a tensor from one stage to the next, so that the receiver need not know its form.
struct TensorForm {
  static constexpr std::size_t max_dimensions = 16;
  static constexpr std::int64_t undefined = -1;

  std::int64_t dimensions = undefined;
  std::int64_t type = 0;
  std::int64_t is_on_gpu = 0;
  std::int64_t requires_grad = 0;
  std::array<std::int64_t, max_dimensions> extents{};

  using Words = std::array<std::int64_t, 4 + max_dimensions>;
};

}  // namespace detail

/// Cuts autograd's graph between the stages of a pipeline, and joins it in the backward pass. Make
/// one in the forward function, and return it as the backward function.
class TorchStage {
 public:
  /// Only the forward function may call `receive`, `send` and `report`.
  explicit TorchStage(Forward& pass) : pass_{&pass} {}

  /// Returns the next tensor that the stage before has sent, with its shape and type.
  [[nodiscard]] at::Tensor receive() {
    at::Tensor tensor;
    if (!receive_tensor(*pass_, tensor)) return tensor;
    inputs_.push_back(std::make_shared<at::Tensor>());
    torch::autograd::set_history(tensor, detail::make_node<detail::StageInput>(inputs_.back()));
    return tensor;
  }

  /// Sends a tensor to the next stage. It may be undefined, or need no gradient, as a mask does.
  void send(const at::Tensor& tensor) {
    const bool requires_grad =
        tensor.defined() && tensor.requires_grad() && !pass_->is_evaluation();
    send_tensor(*pass_, tensor, requires_grad);
    if (requires_grad) outputs_.push_back(torch::autograd::impl::gradient_edge(tensor));
  }

  /// Reports the sum of the losses of `count` samples, on the last stage. The backward pass starts
  /// from it, and applies the loss scale.
  void report(const at::Tensor& loss, FractionalCount count) {
    if (!loss.defined() || loss.numel() != 1)
      detail::throw_error("report() needs the sum of the losses, as a tensor of one element");
    if (!c10::GradMode::is_enabled() && !pass_->is_evaluation())
      detail::throw_error("report() was called in a step while autograd was switched off");
    pass_->report({.sum = loss.item<double>(), .count = count});
    if (loss.requires_grad())
      roots_.add(torch::autograd::impl::gradient_edge(loss),
                 at::ones_like(loss) * pass_->loss_scale());
  }

  /// Runs the backward pass. If the schedule puts work off, that is the gradients of the weights of
  /// matrix products and convolutions.
  void operator()(Backward& back) {
    for (detail::AutogradEdge& output : std::exchange(outputs_, {})) {
      at::Tensor gradient;
      receive_tensor(back, gradient);
      roots_.add(std::move(output), std::move(gradient));
    }
    const detail::GraphRoots roots = std::exchange(roots_, {});
    if (back.puts_off_work()) {
      back.later([split = detail::SplitBackward{roots}]() mutable { split.finish(); });
    } else {
      roots.run_backward(/*keeps_graph=*/false);
    }
    for (const std::shared_ptr<at::Tensor>& gradient : inputs_)
      send_tensor(back, std::exchange(*gradient, {}), /*requires_grad=*/false);
  }

 private:
  using Form = detail::TensorForm;

  static void send_tensor(detail::StagePass& pass, const at::Tensor& tensor, bool requires_grad) {
    Form form;
    if (tensor.defined()) {
      if (tensor.sizes().size() > Form::max_dimensions)
        detail::throw_error("a stage sends tensors of at most ", Form::max_dimensions,
                            " dimensions");
      form = {tensor.dim(), static_cast<std::int64_t>(tensor.scalar_type()),
              tensor.is_cuda() ? 1 : 0, requires_grad ? 1 : 0};
      std::copy(tensor.sizes().begin(), tensor.sizes().end(), form.extents.begin());
    }
    pass.send(std::bit_cast<Form::Words>(form));
    if (tensor.defined()) pass.send(tensor.detach().contiguous().view(-1));
  }

  /// Returns whether the sender wants the tensor's gradient.
  bool receive_tensor(detail::StagePass& pass, at::Tensor& tensor) const {
    Form::Words words{};
    pass.receive(words);
    const auto form = std::bit_cast<Form>(words);
    if (form.dimensions == Form::undefined) return false;
    const at::Device device = form.is_on_gpu != 0
                                  ? at::Device{at::kCUDA, static_cast<c10::DeviceIndex>(gpu_)}
                                  : at::Device{at::kCPU};
    tensor = at::empty({form.extents.data(), static_cast<std::size_t>(form.dimensions)},
                       at::dtype(static_cast<at::ScalarType>(form.type)).device(device));
    pass.receive(tensor.view(-1));
    return form.requires_grad != 0;
  }

  Forward* pass_;
  int gpu_ = pass_->gpu_;
  std::vector<std::shared_ptr<at::Tensor>> inputs_;  // Each gets the gradient of a received tensor.
  std::vector<detail::AutogradEdge> outputs_;
  detail::GraphRoots roots_;
};

}  // namespace ddp
