#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace ddp::detail {

/// While it lives, the gradients that autograd would add to a leaf's `grad()` go to a function
/// instead, on whichever thread computed them. The leaf's own hooks have run by then.
class Interception {
 public:
  using Receiver = std::function<void(const at::Tensor& gradient)>;

  Interception(const at::Tensor& leaf, Receiver receiver)
      : accumulator_{torch::autograd::impl::grad_accumulator(leaf)} {
    auto hook = std::make_unique<Hook>(std::move(receiver));
    hook_ = hook.get();
    accumulator_->add_pre_hook(std::move(hook));
  }

  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;

  /// The node may live on, in a graph that the program keeps.
  ~Interception() {
    std::erase_if(accumulator_->pre_hooks(), [&](const auto& hook) { return hook.get() == hook_; });
  }

 private:
  class Hook final : public torch::autograd::FunctionPreHook {
   public:
    explicit Hook(Receiver receiver) : receiver_{std::move(receiver)} {}

    std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& gradients) override {
      if (gradients.front().defined()) receiver_(gradients.front());
      return {at::Tensor{}};
    }

   private:
    Receiver receiver_;
  };

  decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>())) accumulator_;
  const torch::autograd::FunctionPreHook* hook_ = nullptr;
};

}  // namespace ddp::detail
