/// The adapter's helpers for autograd's graph.
#pragma once

#include <ATen/SequenceNumber.h>
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <atomic>
#include <concepts>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <unordered_set>
#include <utility>
#include <vector>

namespace ddp::detail {

using AutogradNode = torch::autograd::Node;
using AutogradEdge = torch::autograd::Edge;

/// libtorch has changed the kind of pointer that owns a node.
template <class Node, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::derived_from<Node, c10::intrusive_ptr_target>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<Node>(std::forward<Arguments>(arguments)...);
  }
}

/// While this lives, the thread builds a graph that must reuse no node from before it, and whose
/// nodes must not be reused after it.
class SeparateGraph {
 public:
  SeparateGraph() : outer_{std::exchange(number, ++numbers)} {}
  SeparateGraph(const SeparateGraph&) = delete;
  SeparateGraph& operator=(const SeparateGraph&) = delete;
  ~SeparateGraph() { number = outer_; }

  /// Returns the number of the graph that this thread is building, which no other has, or else 0.
  static std::uint64_t current() { return number; }

 private:
  static inline std::atomic<std::uint64_t> numbers = 0;
  static inline thread_local std::uint64_t number = 0;

  std::uint64_t outer_;
};

/// The nodes that this thread creates from the moment that this object is made.
class GraphRegion {
 public:
  /// A leaf's accumulator has the largest sequence number, and belongs to no region.
  [[nodiscard]] bool contains(const AutogradNode* node) const {
    return node != nullptr && node->thread_id() == thread_ && node->sequence_nr() >= first_ &&
           node->sequence_nr() != std::numeric_limits<std::uint64_t>::max();
  }

  /// Returns the region's nodes from which the tensors were computed, each once.
  [[nodiscard]] std::vector<AutogradNode*> nodes_behind(std::span<const at::Tensor> tensors) const {
    std::vector<AutogradNode*> nodes;
    std::unordered_set<const AutogradNode*> seen;
    const auto add = [&](AutogradNode* node) {
      if (contains(node) && seen.insert(node).second) nodes.push_back(node);
    };
    for (const at::Tensor& tensor : tensors) {
      if (tensor.defined()) add(tensor.grad_fn().get());
    }
    for (std::size_t done = 0; done < nodes.size();) {
      for (const AutogradEdge& edge : nodes[done++]->next_edges()) add(edge.function.get());
    }
    return nodes;
  }

 private:
  std::uint64_t first_ = at::sequence_number::peek();
  std::uint64_t thread_ = at::RecordFunction::currentThreadId();
};

}  // namespace ddp::detail
