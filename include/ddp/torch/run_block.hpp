#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function_hook.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <type_traits>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/error.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/tensor_ref.hpp"
#include "ddp/torch/graph.hpp"
#include "ddp/torch/modules.hpp"
#include "ddp/torch/sharded_storage.hpp"

namespace ddp {
namespace detail {

/// Lets `with_values` and `Backward::use` take modules and tensors.
template <class Part>
  requires ModuleLike<Part> || std::same_as<Part, at::Tensor>
struct ShardHandlesOf<Part> {
  static void for_each(const Part& part, FunctionRef<void(const ShardHandle&)> action) {
    for_each_tensor_in(part, [&](const at::Tensor& tensor, TensorRole /*role*/) {
      if (const ShardedStorage* storage = ShardedStorage::of(tensor)) action(*storage->handle());
    });
  }
};

/// The sharded weights of one call of a block. They are gathered for the forward pass, and again
/// around each node that the call has added to autograd's graph. Between two such nodes they are
/// only paused, so they stay until another block needs memory.
class BlockWeights : public std::enable_shared_from_this<BlockWeights> {
 public:
  /// Adds the tensor if it is sharded, unless an enclosing block has it.
  void add(const at::Tensor& tensor) {
    ShardedStorage* storage = ShardedStorage::of(tensor);
    if (storage == nullptr) return;
    for (const BlockWeights* block = this; block != nullptr; block = block->enclosing_) {
      if (block->storages_.contains(storage)) return;
    }
    storages_.insert(storage);
    weights_.push_back({tensor.detach(), storage, tensor._version()});
  }

  /// Runs `forward`, which returns its outputs, while the weights exist.
  void run(FunctionRef<std::vector<at::Tensor>()> forward) {
    if (storages_.empty()) return static_cast<void>(forward());
    const GraphRegion region;
    std::vector<at::Tensor> outputs;
    acquire();
    running = this;
    try {
      outputs = forward();
    } catch (...) {
      end_forward();
      throw;
    }
    end_forward();
    for (const auto& [tensor, storage, version] : weights_) {
      if (tensor._version() != version && gatherer() != nullptr) {
        throw_error("a block has written to the weights ", Quoted{storage->name()},
                    ", of which it has only a copy under "
                    "ddp::Zero3; write them inside trainer.with_values()");
      }
    }
    hook_nodes(region, outputs);
  }

 private:
  struct Weight {
    at::Tensor tensor;  // It keeps the storage alive, and shares the parameter's version.
    const ShardedStorage* storage;
    std::int64_t version;
  };

  /// A backward pass that builds a graph adds nodes that need the weights too, so each pair of
  /// hooks notes the region that its node creates.
  struct NodeRun {
    std::shared_ptr<BlockWeights> block;
    std::optional<GraphRegion> region{};
  };

  class Before final : public torch::autograd::FunctionPreHook {
   public:
    explicit Before(std::shared_ptr<NodeRun> run) : run_{std::move(run)} {}

    std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& gradients) override {
      run_->block->acquire();
      if (c10::GradMode::is_enabled()) run_->region.emplace();
      return gradients;
    }

   private:
    std::shared_ptr<NodeRun> run_;
  };

  class After final : public torch::autograd::FunctionPostHook {
   public:
    explicit After(std::shared_ptr<NodeRun> run) : run_{std::move(run)} {}

    std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& results,
                                       const std::vector<at::Tensor>& /*gradients*/) override {
      run_->block->pause();
      if (const auto region = std::exchange(run_->region, std::nullopt))
        run_->block->hook_nodes(*region, results);
      return results;
    }

   private:
    std::shared_ptr<NodeRun> run_;
  };

  void hook_nodes(const GraphRegion& region, std::span<const at::Tensor> outputs) {
    for (AutogradNode* node : region.nodes_behind(outputs)) {
      const auto run = std::make_shared<NodeRun>(NodeRun{shared_from_this()});
      node->add_pre_hook(std::make_unique<Before>(run));
      node->add_post_hook(std::make_unique<After>(run));
    }
  }

  /// Returns null outside a closure and an evaluation.
  [[nodiscard]] ValueGatherer* gatherer() const {
    return (*storages_.begin())->handle()->gatherer();
  }

  void acquire() {
    const std::lock_guard lock{mutex_};
    if (ValueGatherer* from = gatherer(); from == nullptr) {
      for (const Weight& weight : weights_) weight.storage->require_values();
    } else if (users_ == 0 && !from->resume(use_)) {
      use_ = from->gather([&](auto action) {
        for (const ShardedStorage* storage : storages_) action(*storage->handle());
      });
    }
    ++users_;
  }

  void pause() {
    const std::lock_guard lock{mutex_};
    if (--users_ == 0 && gatherer() != nullptr) gatherer()->pause(use_);
  }

  /// The weights go at once, so that a use outside the block fails wherever that block stands.
  void end_forward() {
    running = std::exchange(enclosing_, nullptr);
    pause();
    if (gatherer() != nullptr) gatherer()->release(std::exchange(use_, 0));
  }

  static inline thread_local const BlockWeights* running = nullptr;

  const BlockWeights* enclosing_ = running;  // It is valid during the forward pass.
  std::unordered_set<const ShardedStorage*> storages_;
  std::vector<Weight> weights_;
  std::mutex mutex_;
  int users_ = 0;  // Autograd may run nodes on a CPU's thread and a GPU's at once.
  std::uint64_t use_ = 0;
};

template <class Block, class... Arguments>
auto call_block(Block& block, Arguments&... arguments) {
  if constexpr (!ModuleLike<Block>) {
    return std::invoke(block, arguments...);
  } else if constexpr (std::derived_from<std::remove_cvref_t<decltype(module_in(block))>,
                                         torch::jit::Module>) {
    return torch::jit::Module{module_in(block)}.forward({c10::IValue{arguments}...});
  } else if constexpr (requires { module_in(block).forward(arguments...); }) {
    return module_in(block).forward(arguments...);
  } else {
    return module_in(block)(arguments...);
  }
}

}  // namespace detail

/// Returns `block(arguments...)`, where `block` is a module or a function. Under `Zero3`, the
/// weights of all modules and parameters among `block` and `arguments` are gathered for this call,
/// and again for its backward pass. The result must hold every tensor that a gradient will come
/// through.
template <class Block, class... Arguments>
auto run_block(Block&& block, Arguments&&... arguments) {  // NOLINT(*-missing-std-forward)
  const auto weights = std::make_shared<detail::BlockWeights>();
  detail::for_each_tensor_in(
      std::tie(block, arguments...),
      [&](const at::Tensor& tensor, detail::TensorRole /*role*/) { weights->add(tensor); });
  const auto call = [&] { return detail::call_block(block, arguments...); };
  if constexpr (std::is_void_v<decltype(call())>) {
    weights->run([&] { return call(), std::vector<at::Tensor>{}; });
  } else {
    std::optional<decltype(call())> result;
    weights->run([&] { return detail::outputs_in(result.emplace(call())); });
    return *std::move(result);  // NOLINT(*-optional-access)
  }
}

}  // namespace ddp
