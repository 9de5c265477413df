#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/model/framework_hook.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/torch/parameters.hpp"
#include "ddp/torch/tensors.hpp"

namespace ddp::detail {

/// While it lives, it diverts the gradients that autograd would add to a leaf's `grad()` to a
/// function, which runs on the thread that computed them, after the leaf's own hooks.
class GradientHook {
 public:
  using Receiver = std::function<void(const at::Tensor& gradient)>;

  GradientHook(const at::Tensor& leaf, Receiver receiver)
      : accumulator_{torch::autograd::impl::grad_accumulator(leaf)} {
    auto hook = std::make_unique<PreHook>(std::move(receiver));
    hook_ = hook.get();
    accumulator_->add_pre_hook(std::move(hook));
  }

  /// Returns whether the node is the accumulator of a leaf that has such a hook.
  static bool is_on(const torch::autograd::Node& node) {
    return std::any_of(node.pre_hooks().begin(), node.pre_hooks().end(), [](const auto& hook) {
      return dynamic_cast<const PreHook*>(hook.get()) != nullptr;
    });
  }

  [[nodiscard]] torch::autograd::Node* node() const { return accumulator_.get(); }

  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;

  /// Removes the hook, since the node may live on in a graph that the program keeps.
  ~GradientHook() {
    std::erase_if(accumulator_->pre_hooks(), [&](const auto& hook) { return hook.get() == hook_; });
  }

 private:
  class PreHook final : public torch::autograd::FunctionPreHook {
   public:
    explicit PreHook(Receiver receiver) : receiver_{std::move(receiver)} {}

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

/// The sums of the gradients that came after their tensors had been announced.
using LateGradients = std::unordered_map<const ParameterMemory*, at::Tensor>;

/// Passes the gradients of one closure from autograd to a trainer. With overlap, it passes each as
/// soon as it is computed. Otherwise it passes what is in `grad()` at the end.
///
/// With overlap, the leaves that the first backward pass will not reach are announced as it begins.
/// What a later backward pass adds to an announced leaf is kept for the next `AutogradPass`.
///
/// A leaf's `grad()` is never the trainer's memory. That memory holds earlier micro-batches, which
/// a `zero_grad` would wipe, and under `Zero2` it does not exist until it is asked for.
class AutogradPass {
 public:
  /// There must be at least one leaf. The leaves and `late` must outlive this object.
  AutogradPass(std::span<const TorchLeaf> leaves, LateGradients& late, Backward& pass,
               FrameworkHook::OnStream on_stream, bool overlaps)
      : leaves_{leaves}, late_{&late}, pass_{&pass}, on_stream_{on_stream}, overlaps_{overlaps} {
    clear_grads_and_autocast_cache();
    std::unordered_set<const void*> seen;
    for (const TorchLeaf& leaf : leaves) {
      Progress& progress = progress_[leaf.memory];
      ++progress.visits;
      const bool is_new = seen.insert(leaf.tensor.unsafeGetTensorImpl()).second;
      if (!overlaps || !is_new || !leaf.tensor.requires_grad()) continue;
      progress.accumulator =
          hooks_
              .emplace_back(leaf.tensor,
                            [this, &leaf](const at::Tensor& more) { receive(leaf, more); })
              .node();
    }
  }

  AutogradPass(const AutogradPass&) = delete;
  AutogradPass& operator=(const AutogradPass&) = delete;
  ~AutogradPass() { clear_grads_and_autocast_cache(); }

  void run(FunctionRef<void()> closure) {
    if (!late_->empty()) report_late_gradients();
    for (const TorchLeaf& leaf : leaves_) {  // A frozen leaf must not hold up later buckets.
      if (overlaps_ && !leaf.tensor.requires_grad() && may_announce(leaf)) leave_unused(leaf);
    }
    const auto version = placeholder_._version();
    on_current_stream(leaves_.front().tensor, on_stream_, closure);
    if (!is_infinite(placeholder_.item<double>()) || placeholder_._version() != version)
      throw_changed("a gradient");
    for (const TorchLeaf& leaf : leaves_) collect_grad(leaf);
    for (const TorchLeaf& leaf : leaves_) {
      const Progress& progress = progress_[leaf.memory];
      if (!progress.is_used && !progress.is_ready) leave_unused(leaf);
    }
  }

 private:
  /// The state of one gradient, which tied leaves share.
  struct Progress {
    int visits = 0;
    bool is_used = false;
    bool is_ready = false;
    torch::autograd::Node* accumulator = nullptr;
  };

  /// A tied gradient is final only when the closure returns.
  bool may_announce(const TorchLeaf& leaf) {
    const Progress& progress = progress_[leaf.memory];
    return progress.visits == 1 && !progress.is_ready;
  }

  void announce(const TorchLeaf& leaf) {
    progress_[leaf.memory].is_ready = true;
    pass_->ready(*leaf.memory);
  }

  /// It goes through the leaves as a backward pass would, so that sharded buckets can leave early.
  void report_late_gradients() {
    for (std::size_t i = leaves_.size(); i-- > 0;) {
      const TorchLeaf& leaf = leaves_[i];
      if (const auto late = late_->extract(leaf.memory)) {
        add(leaf, late.mapped());
        announce(leaf);
      } else if (may_announce(leaf)) {
        leave_unused(leaf);
      }
    }
  }

  /// Runs at the first gradient of each backward pass.
  void begin_backward() {
    const auto& graph = *torch::autograd::get_current_graph_task_nodes_in_graph();
    for (const TorchLeaf& leaf : leaves_) {
      const at::Tensor& grad = leaf.tensor.mutable_grad();
      // The program has cleared a gradient between two passes, and it cannot be taken back.
      if (is_sent(leaf) && !grad.is_same(placeholder_)) throw_changed(leaf);
      if (may_announce(leaf) && !grad.defined() &&
          !graph.contains(progress_[leaf.memory].accumulator))
        leave_unused(leaf);
    }
  }

  [[nodiscard]] bool is_sent(const TorchLeaf& leaf) const {
    return sent_.contains(leaf.tensor.unsafeGetTensorImpl());
  }

  /// Autocast keeps its 16-bit copies of the weights until it is told to drop them. A copy from
  /// before an update would be stale, and one from an evaluation would pass no gradient on.
  void clear_grads_and_autocast_cache() const {
    for (const TorchLeaf& leaf : leaves_) leaf.tensor.mutable_grad().reset();
    at::autocast::clear_cache();
  }

  void receive(const TorchLeaf& leaf, const at::Tensor& gradient) {
    const std::lock_guard lock{mutex_};
    const int task = torch::autograd::get_current_graph_task_id();
    if (std::exchange(task_, task) != task) begin_backward();
    collect_grad(leaf);
    add(leaf, gradient);
    leaf.tensor.mutable_grad() = placeholder_;
    sent_.insert(leaf.tensor.unsafeGetTensorImpl());
    if (may_announce(leaf)) announce(leaf);
  }

  void collect_grad(const TorchLeaf& leaf) {
    const at::Tensor grad = std::exchange(leaf.tensor.mutable_grad(), {});
    if (!grad.defined() || grad.is_same(placeholder_)) return;
    if (is_sent(leaf)) throw_changed(leaf);
    add(leaf, grad);
  }

  void add(const TorchLeaf& leaf, const at::Tensor& gradient) {
    Progress& progress = progress_[leaf.memory];
    if (progress.is_ready) {
      const c10::AutoGradMode recording{false};
      at::Tensor& late = (*late_)[leaf.memory];
      if (!late.defined()) late = at::zeros(leaf.tensor.sizes(), leaf.tensor.options());
      late.add_(gradient);
      return;
    }
    progress.is_used = true;
    write_grad(leaf, [&](const at::Tensor& target, bool is_stale) {
      is_stale ? overwrite(target, gradient) : static_cast<void>(target.add_(gradient));
    });
  }

  void leave_unused(const TorchLeaf& leaf) {
    Progress& progress = progress_[leaf.memory];
    progress.is_ready = progress.visits == 1;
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

  [[noreturn]] static void throw_changed(std::string_view gradient) {
    throw_error(gradient,
                " changed after backward() had started to reduce it. Leave grad() alone after "
                "backward(), or give the ddp::TorchModel {.overlap = false}");
  }

  [[noreturn]] static void throw_changed(const TorchLeaf& leaf) {
    throw_changed(concat("the gradient of '", leaf.name, "'"));
  }

  std::span<const TorchLeaf> leaves_;
  LateGradients* late_;
  Backward* pass_;
  FrameworkHook::OnStream on_stream_;
  bool overlaps_;
  /// This replaces a gradient in `grad()` once it has been sent. libtorch's clipping would skip an
  /// undefined gradient silently, but it modifies this one, which `run` detects.
  at::Tensor placeholder_ = at::full({}, infinity(), at::kFloat);
  std::mutex mutex_;
  std::unordered_map<const ParameterMemory*, Progress> progress_;
  std::unordered_set<const void*>
      sent_;       // The leaves whose `grad()` has been given the placeholder.
  int task_ = -1;  // It is autograd's number for the running backward pass.
  std::deque<GradientHook> hooks_;
};

}  // namespace ddp::detail
