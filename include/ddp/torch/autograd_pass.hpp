#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "ddp/detail/function_ref.hpp"
#include "ddp/device/context.hpp"
#include "ddp/error.hpp"
#include "ddp/model/attendant.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/torch/interception.hpp"
#include "ddp/torch/tensors.hpp"

namespace ddp::detail {

/// One visit of a libtorch parameter.
struct TorchLeaf {
  std::string name;
  at::Tensor tensor;
  ParameterMemory* memory = nullptr;
};

/// Brings the gradients of one closure from autograd to a trainer.
///
/// It adds them to the trainer's memory itself. Autograd would leave that memory after a
/// `zero_grad()` or under `create_graph`, and `Zero2` has none until it is asked.
class AutogradPass {
 public:
  /// There must be a leaf, and they must outlive it.
  AutogradPass(std::span<const TorchLeaf> leaves, Backward& pass, Attendant::OnStream on_stream,
               bool overlaps)
      : leaves_{leaves}, pass_{&pass}, on_stream_{on_stream}, overlaps_{overlaps} {
    std::unordered_set<const void*> seen;
    for (const TorchLeaf& leaf : leaves) {
      ++progress_[leaf.memory].visits;
      if (seen.insert(leaf.tensor.unsafeGetTensorImpl()).second) watch(leaf);
    }
  }

  void run(FunctionRef<void()> closure) {
    on_current_stream(closure);
    for (const Watch& watch : watches_) notice_own_writes(watch);
    for (const TorchLeaf& leaf : leaves_) {
      if (!progress_[leaf.memory].is_used) pass_->unused(*leaf.memory);
    }
  }

 private:
  /// Of a gradient, which tied leaves share.
  struct Progress {
    int visits = 0;
    bool is_used = false;
    bool is_announced = false;
  };

  /// What the closure finds in a leaf's `grad()`: the trainer's memory, or under `Zero2` nothing.
  struct Watch {
    const TorchLeaf* leaf = nullptr;
    at::Tensor grad{};
    std::int64_t version = 0;
  };

  void watch(const TorchLeaf& leaf) {
    Watch& added = watches_.emplace_back(Watch{&leaf});
    if (!leaf.memory->lease) {
      added.grad = tensor_like(leaf.tensor, leaf.memory->grad);
      added.version = added.grad._version();
    }
    leaf.tensor.mutable_grad() = added.grad;
    if (!leaf.tensor.requires_grad()) return;
    interceptions_.emplace_back(leaf.tensor,
                                [this, &leaf](const at::Tensor& more) { receive(leaf, more); });
  }

  void receive(const TorchLeaf& leaf, const at::Tensor& gradient) {
    const std::lock_guard lock{mutex_};
    Progress& progress = mark_used(leaf);
    add(leaf, gradient);
    if (!overlaps_ || progress.visits > 1) return;
    progress.is_announced = true;
    pass_->ready(*leaf.memory);
  }

  /// The closure may have written to `grad()`, or put another tensor there. That one replaces what
  /// the closure could see.
  void notice_own_writes(const Watch& watch) {
    const at::Tensor& now = watch.leaf->tensor.grad();
    if (watch.grad.defined() && watch.grad._version() != watch.version) mark_used(*watch.leaf);
    if (!now.defined() || now.is_same(watch.grad)) return;
    mark_used(*watch.leaf);
    const c10::AutoGradMode recording{false};
    const at::Tensor target = target_of(*watch.leaf);
    on_current_stream([&] { watch.grad.defined() ? target.copy_(now) : target.add_(now); });
  }

  Progress& mark_used(const TorchLeaf& leaf) {
    Progress& progress = progress_[leaf.memory];
    if (progress.is_announced) {
      throw_error("the gradient of '", leaf.name,
                  "' changed after backward() had sent it on its way. Call backward() once in a "
                  "closure and leave grad() alone, or give the ddp::TorchModel {.overlap = false}");
    }
    progress.is_used = true;
    return progress;
  }

  void add(const TorchLeaf& leaf, const at::Tensor& gradient) const {
    const c10::AutoGradMode recording{false};
    const at::Tensor target = target_of(leaf);
    on_current_stream([&] { target.add_(gradient); });
  }

  /// A tensor of its own, so that the version of `grad()` counts only the closure's writes.
  static at::Tensor target_of(const TorchLeaf& leaf) {
    return tensor_like(leaf.tensor, leaf.memory->open_grad().data());
  }

  void on_current_stream(FunctionRef<void()> task) const {
    const c10::Device device = leaves_.front().tensor.device();
    if (!device.is_cuda()) return task();
    const c10::Stream current = c10::impl::VirtualGuardImpl{device.type()}.getStream(device);
    on_stream_(static_cast<CUstream_st*>(current.native_handle()), task);
  }

  std::span<const TorchLeaf> leaves_;
  Backward* pass_;
  Attendant::OnStream on_stream_;
  bool overlaps_;
  std::mutex mutex_;
  std::unordered_map<const ParameterMemory*, Progress> progress_;
  std::deque<Watch> watches_;
  std::deque<Interception> interceptions_;
};

}  // namespace ddp::detail
