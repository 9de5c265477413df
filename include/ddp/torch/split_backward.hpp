#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function_hook.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ddp/torch/autograd_pass.hpp"
#include "ddp/torch/graph.hpp"

namespace ddp::detail {

/// The places in autograd's graph from which a backward pass starts, with their gradients.
struct GraphRoots {
  std::vector<AutogradEdge> edges;
  std::vector<at::Tensor> gradients;

  /// Does nothing for a gradient that is undefined.
  void add(AutogradEdge edge, at::Tensor gradient) {
    if (!gradient.defined()) return;
    edges.push_back(std::move(edge));
    gradients.push_back(std::move(gradient));
  }

  void run_backward(bool keeps_graph) const {
    if (edges.empty()) return;
    torch::autograd::Engine::get_default_engine().execute(edges, gradients, keeps_graph,
                                                          /*create_graph=*/false,
                                                          /*accumulate_grad=*/true);
  }
};

/// A backward pass in two parts. The first leaves out the gradients of the weights of matrix
/// products and convolutions, which are about half of the work, and the second computes only those.
///
/// Such a node computes a gradient only for an edge that is there. So each part runs it without the
/// edges of the other.
class SplitBackward {
 public:
  /// Runs the first part, and frees what the second does not need.
  explicit SplitBackward(const GraphRoots& roots) {
    std::vector<AutogradEdge> others;
    std::unordered_set<const AutogradNode*> seen;
    for (std::vector<AutogradEdge> open = roots.edges; !open.empty();) {
      const AutogradEdge edge = std::move(open.back());
      open.pop_back();
      if (!edge.is_valid() || !seen.insert(edge.function.get()).second) continue;
      if (!cut_weights(edge)) others.push_back(edge);
      open.insert(open.end(), edge.function->next_edges().begin(),
                  edge.function->next_edges().end());
    }
    roots.run_backward(/*keeps_graph=*/true);
    for (const AutogradEdge& edge : others) edge.function->release_variables();
  }

  /// Runs the second part.
  void finish() {
    GraphRoots roots;
    for (Product& product : std::exchange(products_, {})) {
      AutogradNode& node = *product.node.function;
      node.next_edges() = std::move(product.weights);
      // The gradient has been through the hooks already.
      node.pre_hooks().clear();
      node.tensor_pre_hooks().clear();
      node.retains_grad_hooks().clear();
      roots.add(std::move(product.node), std::move(*product.gradient));
    }
    roots.run_backward(/*keeps_graph=*/false);
  }

 private:
  struct Product {
    AutogradEdge node;
    /// These are the node's edges, of which only those to weights are valid.
    std::vector<AutogradEdge> weights;
    std::shared_ptr<at::Tensor> gradient = std::make_shared<at::Tensor>();
  };

  class KeepGradient final : public torch::autograd::FunctionPreHook {
   public:
    explicit KeepGradient(std::shared_ptr<at::Tensor> kept) : kept_{std::move(kept)} {}
    std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& gradients) override {
      *kept_ = gradients.front();
      return gradients;
    }

   private:
    std::shared_ptr<at::Tensor> kept_;
  };

  static bool is_one_of(const AutogradNode& node, const auto& names) {
    return std::find(names.begin(), names.end(), node.name()) != names.end();
  }

  /// Returns whether only views and casts, which save no tensor, lie between the edge and a leaf
  /// whose gradient goes straight to a trainer. The program may read that of any other at once.
  static bool leads_to_weight(const AutogradEdge& edge) {
    constexpr std::array<std::string_view, 5> views{
        "TBackward0", "ToCopyBackward0", "TransposeBackward0", "PermuteBackward0", "ViewBackward0"};
    AutogradNode* node = edge.function.get();
    while (node != nullptr && is_one_of(*node, views)) node = node->next_edge(0).function.get();
    return node != nullptr && GradientHook::is_on(*node);
  }

  /// Returns false unless the edge leads to a product with a weight.
  bool cut_weights(const AutogradEdge& edge) {
    constexpr std::array<std::string_view, 3> products{"MmBackward0", "AddmmBackward0",
                                                       "ConvolutionBackward0"};
    AutogradNode& node = *edge.function;
    std::vector<AutogradEdge>& edges = node.next_edges();
    if (!is_one_of(node, products) || std::none_of(edges.begin(), edges.end(), leads_to_weight))
      return false;
    Product& product =
        products_.emplace_back(Product{edge, std::vector<AutogradEdge>(edges.size())});
    for (std::size_t i = 0; i < edges.size(); ++i) {
      if (leads_to_weight(edges[i])) std::swap(edges[i], product.weights[i]);
    }
    node.add_pre_hook(std::make_unique<KeepGradient>(product.gradient));
    return true;
  }

  std::vector<Product> products_;
};

}  // namespace ddp::detail
