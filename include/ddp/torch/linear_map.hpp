#pragma once

#include <ATen/ATen.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "ddp/torch/graph.hpp"

namespace ddp::detail {

/// An operation of autograd that is given as a linear map and its transpose.
class LinearMap final : public AutogradNode {
 public:
  using Function = std::function<at::Tensor(const at::Tensor&)>;

  LinearMap(const at::Tensor& input, Function map, Function transpose)
      : AutogradNode{torch::autograd::collect_next_edges(input)},
        map_{std::move(map)},
        transpose_{std::move(transpose)} {}

  static at::Tensor of(const at::Tensor& input, const Function& map, const Function& transpose) {
    at::Tensor output = map(input.detach());
    if (c10::GradMode::is_enabled() && input.requires_grad())
      torch::autograd::set_history(output, make_node<LinearMap>(input, map, transpose));
    return output;
  }

  [[nodiscard]] std::string name() const override { return "ddp::LinearMap"; }

 private:
  std::vector<at::Tensor> apply(
      std::vector<at::Tensor>&& gradients) override {  // NOLINT(*-param-not-moved)
    const at::Tensor& own = gradients.front();
    return {of(own.defined() ? own : input_metadata(0).zeros_like(), transpose_, map_)};
  }

  Function map_;
  Function transpose_;
};

}  // namespace ddp::detail
