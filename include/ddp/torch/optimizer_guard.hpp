#pragma once

#include <ATen/ATen.h>
#include <torch/csrc/autograd/variable.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include "ddp/error.hpp"

namespace ddp::detail {

/// Detects a `torch::optim` optimizer that is used beside a trainer, where it would do nothing or
/// do harm. Every such optimizer reads its parameters' `grad()` while autograd is off.
class OptimizerGuard : public std::enable_shared_from_this<OptimizerGuard> {
 public:
  static constexpr const char* advice =
      "The trainer makes the update, so remove any torch::optim optimizer, and give the trainer "
      "one such as ddp::AdamW, or give it yours in a ddp::TorchOptimizer and do not call its "
      "step()";

  /// Says what `grad()` holds.
  enum class Phase : std::uint8_t {
    /// It holds the program's own gradients, or those of a closure without overlap.
    real,
    /// It holds placeholders for the gradients that have been sent.
    overlapping,
    /// It is empty, or holds what a `TorchOptimizer` has applied, until the program writes to it.
    after_closure,
    /// It is empty between `reduce` and `step`, where libtorch's clipping would silently skip it.
    reduced,
  };

  /// The guard throws nothing once `trainer` has expired.
  explicit OptimizerGuard(std::weak_ptr<const void> trainer) : trainer_{std::move(trainer)} {}

  void watch(const at::Tensor& leaf) {
    torch::autograd::AutogradMeta* old = torch::autograd::impl::get_autograd_meta(leaf);
    if (old != nullptr && !old->is_view_)
      leaf.unsafeGetTensorImpl()->set_autograd_meta(
          std::make_unique<Watched>(*old, shared_from_this()));
  }

  /// Starts a phase. Returns whether `grad()` was read with autograd off since the last call.
  bool enter(Phase phase) {
    phase_ = phase;
    return was_read_.exchange(false);
  }

 private:
  /// Replaces a leaf's autograd metadata, which holds its `grad()`, to observe the accesses.
  class Watched final : public torch::autograd::AutogradMeta {
   public:
    template <class Meta>
    Watched(Meta& old, std::shared_ptr<OptimizerGuard> guard) : guard_{std::move(guard)} {
      Meta& own = *this;
      std::swap(own.name_, old.name_);
      std::swap(own.grad_, old.grad_);
      std::swap(own.grad_accumulator_, old.grad_accumulator_);
      std::swap(own.fw_grad_, old.fw_grad_);
      std::swap(own.hooks_, old.hooks_);
      std::swap(own.cpp_hooks_list_, old.cpp_hooks_list_);
      std::swap(own.post_acc_grad_hooks_, old.post_acc_grad_hooks_);
      own.requires_grad_ = old.requires_grad_;
      if constexpr (requires { old.grad_dtype_; }) {
        own.grad_dtype_ = old.grad_dtype_;
        own.allow_grad_dtype_mismatch_ = old.allow_grad_dtype_mismatch_;
      }
    }

    const at::Tensor& grad() const override {
      if (!c10::GradMode::is_enabled() || guard_->phase_ == Phase::reduced)
        guard_->note_read(grad_);
      return grad_;
    }

    /// A program may give the parameters gradients of its own between two steps.
    at::Tensor& mutable_grad() override {
      Phase expected = Phase::after_closure;
      guard_->phase_.compare_exchange_strong(expected, Phase::real);
      return grad_;
    }

   private:
    std::shared_ptr<OptimizerGuard> guard_;
  };

  void note_read(const at::Tensor& gradient) {
    was_read_ = true;
    if (trainer_.expired()) return;
    if (phase_ == Phase::reduced) {
      throw_error(
          "a parameter's grad() was read between reduce() and step(), when it is empty; use "
          "gradient_norms() and ddp::ClipNorm. ",
          advice);
    }
    if (phase_ == Phase::after_closure)
      throw_error("a parameter's grad() was read with autograd off after its closure. ", advice);
    if (phase_ == Phase::overlapping && gradient.defined()) {
      throw_error("a parameter's grad() was read after backward() had started to reduce it. ",
                  advice, ". To read or change it, give the ddp::TorchModel {.overlap = false}");
    }
  }

  std::weak_ptr<const void> trainer_;
  std::atomic<Phase> phase_ = Phase::real;
  std::atomic<bool> was_read_ = false;
};

}  // namespace ddp::detail
