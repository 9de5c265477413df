#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ddp/error.hpp"
#include "ddp/torch/block_state.hpp"
#include "ddp/torch/graph.hpp"
#include "ddp/torch/modules.hpp"
#include "ddp/torch/run_block.hpp"

namespace ddp {
namespace detail {

/// Stands in autograd's graph for all the nodes of one call of a block, and has the edges that left
/// them. So a weight gets one gradient, however many blocks share it, and its hooks run once.
class RecomputeBackward final : public AutogradNode {
 public:
  /// Runs the block, and returns all its outputs.
  using Forward = std::function<std::vector<at::Tensor>()>;

  RecomputeBackward(BlockState state, Forward forward)
      : call_{std::make_unique<Call>(Call{std::move(state), std::move(forward)})} {}

  [[nodiscard]] std::string name() const override { return "ddp::RecomputeBackward"; }
  void release_variables() override { call_.reset(); }

  void take_edges(const GraphRegion& region, std::span<const at::Tensor> outputs) {
    for (const AutogradNode* node : region.nodes_behind(outputs)) {
      for (const AutogradEdge& edge : node->next_edges()) {
        if (edge.is_valid() && !region.contains(edge.function.get()) &&
            places_.emplace(edge, num_outputs()).second)
          add_next_edge(edge);
      }
    }
  }

  /// Notes that the next gradient of this node is that of the block's output number `index`.
  void add_output(std::size_t index) { outputs_.push_back(index); }

 private:
  struct Call {
    BlockState state;
    Forward forward;
  };

  [[noreturn]] static void throw_differs() {
    throw_error(
        "a block of ddp::recompute took another path when it ran again; it must depend only on its "
        "arguments and weights");
  }

  std::vector<at::Tensor> apply(
      std::vector<at::Tensor>&& gradients) override {  // NOLINT(*-param-not-moved)
    if (!call_)
      throw_error("a second backward pass through ddp::recompute needs retain_graph in the first");
    if (c10::GradMode::is_enabled())
      throw_error(
          "ddp::recompute cannot be differentiated twice; use ddp::run_block for this block");
    std::vector<at::Tensor> results(num_outputs());
    const GraphRegion region;
    call_->state.replay(call_->forward, [&](const std::vector<at::Tensor>& all) {
      std::vector<at::Tensor> roots;
      std::vector<at::Tensor> root_gradients;
      for (std::size_t i = 0; i < outputs_.size(); ++i) {
        if (outputs_[i] >= all.size() || !region.contains(all[outputs_[i]].grad_fn().get()))
          throw_differs();
        if (!gradients[i].defined()) continue;
        roots.push_back(all[outputs_[i]]);
        root_gradients.push_back(std::move(gradients[i]));
      }
      if (roots.empty()) return;
      results = torch::autograd::grad(roots, cut_off(region, roots), root_gradients,
                                      /*retain_graph=*/false, /*create_graph=*/false,
                                      /*allow_unused=*/true);
    });
    return results;
  }

  /// Leads each edge that leaves the region to a new leaf, and returns a leaf for each of this
  /// node's edges.
  std::vector<at::Tensor> cut_off(const GraphRegion& region, std::span<const at::Tensor> roots) {
    std::vector<at::Tensor> leaves;
    for (const AutogradEdge& edge : next_edges()) {
      const auto& form = edge.function->input_metadata(edge.input_nr);
      leaves.push_back(at::empty({}, form.options())
                           .expand_symint(form.shape_as_dim_vector())
                           .detach()
                           .requires_grad_());
    }
    for (AutogradNode* node : region.nodes_behind(roots)) {
      // A change of a view in place wraps a node, whose edges but the first must match the
      // wrapper's.
      auto* wrapper = dynamic_cast<torch::autograd::CopySlices*>(node);
      for (std::size_t i = 0; i < node->num_outputs(); ++i) {
        AutogradEdge& edge = node->next_edges()[i];
        if (!edge.is_valid() || region.contains(edge.function.get())) continue;
        const auto place = places_.find(edge);
        if (place == places_.end()) throw_differs();
        edge = torch::autograd::impl::gradient_edge(leaves[place->second]);
        if (wrapper != nullptr && i > 0) wrapper->fn->next_edges()[i] = edge;
      }
    }
    return leaves;
  }

  std::unique_ptr<Call> call_;
  std::unordered_map<AutogradEdge, std::size_t> places_;
  std::vector<std::size_t> outputs_;
};

template <class Block>
concept CapturesNothing =
    ModuleLike<Block> || std::is_empty_v<Block> ||
    std::is_function_v<std::remove_pointer_t<Block>> || std::is_member_function_pointer_v<Block>;

/// A module is kept by reference, and anything else as a copy unless it comes in a `std::ref`.
template <class T>
using Kept = std::conditional_t<std::derived_from<std::remove_cvref_t<T>, torch::nn::Module> &&
                                    std::is_lvalue_reference_v<T>,
                                T, std::unwrap_ref_decay_t<T>>;

/// A cast that autocast has cached would belong to the graph of only one of the two calls.
auto run_without_cache(auto& call) {
  const auto restore = c10::make_scope_exit([was_on = at::autocast::is_autocast_cache_enabled()] {
    at::autocast::set_autocast_cache_enabled(was_on);
  });
  at::autocast::set_autocast_cache_enabled(false);
  return std::apply([](auto&... parts) { return run_block(parts...); }, call);
}

}  // namespace detail

/// Works as `run_block` does, but keeps only the arguments, and runs the block again in the
/// backward pass. That call gets the same random numbers, and does not change the modules' buffers
/// again.
///
/// The arguments are copied, as by `std::thread`, except for modules. A function must capture
/// nothing, since it is called after its scope has ended.
template <class Block, class... Arguments>
auto recompute(Block&& block, Arguments&&... arguments) {
  static_assert(detail::CapturesNothing<std::decay_t<Block>>,
                "ddp: recompute calls its function again in the backward pass, so the function "
                "cannot capture anything. Pass modules and tensors as arguments.");
  using Call = std::tuple<detail::Kept<Block>, detail::Kept<Arguments>...>;
  const auto call =
      std::make_shared<Call>(std::forward<Block>(block), std::forward<Arguments>(arguments)...);
  // Each run gets copies of its own, so that it cannot assign to the next one's arguments.
  const auto run = [call] {
    const detail::SeparateGraph separate;
    Call own = *call;
    return detail::run_without_cache(own);
  };
  if (!c10::GradMode::is_enabled()) return run();

  detail::BlockState state{*call};
  const detail::GraphRegion region;
  auto result = run();
  state.note_first_run(detail::outputs_in(result));

  const at::Device device = state.device();
  const auto node = detail::make_node<detail::RecomputeBackward>(
      std::move(state), [run] { return detail::outputs_in(run()); });
  node->take_edges(region, detail::outputs_in(result));
  std::size_t outputs = 0;
  detail::for_each_output(result, [&](at::Tensor& output) {
    const std::size_t index = outputs++;
    if (!region.contains(output.grad_fn().get())) return;
    if (!output.is_cpu() && output.device() != device)
      detail::throw_error("a block of ddp::recompute must run on the device of its arguments");
    output = output.detach();
    torch::autograd::set_history(output, node);
    node->add_output(index);
  });
  return result;
}

}  // namespace ddp
