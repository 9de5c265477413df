#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>

#include <deque>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/model/framework_hook.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/torch/cuda.hpp"
#include "ddp/torch/interception.hpp"
#include "ddp/torch/tensors.hpp"

namespace ddp::detail {

/// One visit of a libtorch parameter.
struct TorchLeaf {
  std::string name;
  at::Tensor tensor;
  ParameterMemory* memory = nullptr;
};

/// Brings the gradients of one closure from autograd to a trainer: each as soon as it is made, or
/// else what is in `grad()` at the end.
///
/// A leaf's `grad()` is never the trainer's memory. That has earlier micro-batches in it, which a
/// `zero_grad` would wipe, and under `Zero2` it does not exist until it is asked for.
class AutogradPass {
 public:
  /// There must be a leaf, and they must outlive it.
  AutogradPass(std::span<const TorchLeaf> leaves, Backward& pass, FrameworkHook::OnStream on_stream,
               bool overlaps)
      : leaves_{leaves}, pass_{&pass}, on_stream_{on_stream}, overlaps_{overlaps} {
    clear_leftovers();
    std::unordered_set<const void*> seen;
    for (const TorchLeaf& leaf : leaves) {
      ++progress_[leaf.memory].visits;
      const bool is_new = seen.insert(leaf.tensor.unsafeGetTensorImpl()).second;
      if (!overlaps || !is_new || !leaf.tensor.requires_grad()) continue;
      interceptions_.emplace_back(leaf.tensor,
                                  [this, &leaf](const at::Tensor& more) { receive(leaf, more); });
    }
  }

  AutogradPass(const AutogradPass&) = delete;
  AutogradPass& operator=(const AutogradPass&) = delete;
  ~AutogradPass() { clear_leftovers(); }

  void run(FunctionRef<void()> closure) {
    for (const TorchLeaf& leaf : leaves_) {  // Or a frozen leaf would hold up all later buckets.
      if (overlaps_ && !leaf.tensor.requires_grad() && progress_[leaf.memory].visits == 1)
        leave_unused(leaf);
    }
    const auto version = placeholder_._version();
    on_current_stream(leaves_.front().tensor, on_stream_, closure);
    if (!is_infinite(placeholder_.item<double>()) || placeholder_._version() != version)
      refuse("a gradient");
    for (const TorchLeaf& leaf : leaves_) collect_grad(leaf);
    for (const TorchLeaf& leaf : leaves_) {
      const Progress& progress = progress_[leaf.memory];
      if (!progress.is_used && !progress.is_announced) leave_unused(leaf);
    }
  }

 private:
  /// Of a gradient, which tied leaves share.
  struct Progress {
    int visits = 0;
    bool is_used = false;
    bool is_announced = false;
  };

  /// Autocast keeps its 16-bit copies of the weights until it is told to drop them. A copy from
  /// before an update would be stale, and one from an evaluation would pass no gradient on.
  void clear_leftovers() const {
    for (const TorchLeaf& leaf : leaves_) leaf.tensor.mutable_grad().reset();
    at::autocast::clear_cache();
  }

  void receive(const TorchLeaf& leaf, const at::Tensor& gradient) {
    const std::lock_guard lock{mutex_};
    collect_grad(leaf);
    add(leaf, gradient);
    leaf.tensor.mutable_grad() = placeholder_;
    Progress& progress = progress_[leaf.memory];
    if (progress.visits > 1) return;
    progress.is_announced = true;
    pass_->ready(*leaf.memory);
  }

  void collect_grad(const TorchLeaf& leaf) {
    at::Tensor& grad = leaf.tensor.mutable_grad();
    if (grad.defined() && !grad.is_same(placeholder_)) add(leaf, grad);
    grad.reset();
  }

  void add(const TorchLeaf& leaf, const at::Tensor& gradient) {
    Progress& progress = progress_[leaf.memory];
    if (progress.is_announced) refuse(concat("the gradient of '", leaf.name, "'"));
    progress.is_used = true;
    write_grad(leaf, [&](const at::Tensor& target, bool is_stale) {
      is_stale ? overwrite(target, gradient) : static_cast<void>(target.add_(gradient));
    });
  }

  void leave_unused(const TorchLeaf& leaf) {
    Progress& progress = progress_[leaf.memory];
    progress.is_announced = progress.visits == 1;
    if (leaf.memory->is_grad_stale)
      write_grad(leaf, [](const at::Tensor& target, bool /*is_stale*/) { target.zero_(); });
    pass_->unused(*leaf.memory);
  }

  void write_grad(const TorchLeaf& leaf,
                  FunctionRef<void(const at::Tensor&, bool is_stale)> write) const {
    const c10::AutoGradMode recording{false};
    const at::Tensor target = tensor_like(leaf.tensor, leaf.memory->open_grad().data());
    const bool is_stale = std::exchange(leaf.memory->is_grad_stale, false);
    on_current_stream(target, on_stream_, [&] { write(target, is_stale); });
  }

  [[noreturn]] static void refuse(std::string_view gradient) {
    throw_error(gradient,
                " changed after backward() had sent it on its way. Call backward() once in a "
                "closure and leave grad() alone, or give the ddp::TorchModel {.overlap = false}");
  }

  std::span<const TorchLeaf> leaves_;
  Backward* pass_;
  FrameworkHook::OnStream on_stream_;
  bool overlaps_;
  /// Stands in `grad()` for what has gone. libtorch's clipping would pass over an empty one in
  /// silence, but changes this, and so is noticed.
  at::Tensor placeholder_ = at::full({}, infinity(), at::kFloat);
  std::mutex mutex_;
  std::unordered_map<const ParameterMemory*, Progress> progress_;
  std::deque<Interception> interceptions_;
};

}  // namespace ddp::detail
