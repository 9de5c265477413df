/// The layers of a transformer, each with its derivative.
///
/// `forward` keeps what `backward` needs, and its input must stay unchanged until then. `backward`
/// takes dy, the loss's gradient at the layer's output. It adds to the gradients of the layer's
/// weights, and gives dx, the gradient at the layer's input.
#pragma once

#include <span>

#include <Eigen/Core>

#include <ddp/model/parameter.hpp>

#include "examples/common/batch.hpp"
#include "examples/gpt/dimension.hpp"
#include "examples/gpt/matrix.hpp"
#include "examples/gpt/weights.hpp"

namespace gpt {

inline constexpr ddp::ParameterOptions no_decay{.weight_decay = false};

/// y = x W + b. Either the inputs or the outputs may be split. The others are then whole and equal
/// on the tensor group, and so is their gradient.
class Linear {
 public:
  Linear(const Dimension& inputs, const Dimension& outputs, Precision precision)
      : inputs_{inputs},
        outputs_{outputs},
        weight_{{inputs.size, outputs.size}, precision},
        bias_{{outputs.size}, precision} {}

  void visit_parameters(auto&& visit) {
    weight_.visit_as(visit, "weight", {}, inputs_.split ? inputs_.mark(0) : outputs_.mark(1));
    bias_.visit_as(visit, "bias", no_decay, outputs_.mark(0));
  }

  const Matrix& forward(const Matrix& x);
  void backward(const Matrix& dy, Matrix& dx);

 private:
  Dimension inputs_;
  Dimension outputs_;
  Weights weight_;
  Weights bias_;
  const Matrix* x_ = nullptr;
  Matrix y_;
};

/// Normalizes each row to mean 0 and variance 1, and then applies a learned scale and shift.
class LayerNorm {
 public:
  LayerNorm(Eigen::Index width, Precision precision)
      : weight_{{width}, precision, 1}, bias_{{width}, precision} {}

  void visit_parameters(auto&& visit) {
    weight_.visit_as(visit, "weight", no_decay);
    bias_.visit_as(visit, "bias", no_decay);
  }

  const Matrix& forward(const Matrix& x);
  /// Adds to `dx`, since the residual stream brings a gradient of its own.
  void backward(const Matrix& dy, Matrix& dx);

 private:
  Weights weight_;
  Weights bias_;
  Matrix normalised_;
  Eigen::VectorXf inverse_deviation_;
  Matrix y_;
};

/// GPT-2's activation: y = x/2 (1 + tanh(sqrt(2/pi) (x + 0.044715 x^3))).
class Gelu {
 public:
  const Matrix& forward(const Matrix& x);
  /// Turns dy into dx in place.
  void backward(Matrix& gradient) const;

 private:
  const Matrix* x_ = nullptr;
  Matrix y_;
};

/// Each token averages the values of itself and of the tokens before it, weighted by how well its
/// query matches their keys. The input's columns are the queries, the keys and the values, each
/// cut into `heads` parts that attend independently.
class CausalAttention {
 public:
  explicit CausalAttention(Eigen::Index heads) : heads_{heads} {}

  const Matrix& forward(const Matrix& qkv, Eigen::Index length);
  void backward(const Matrix& dy, Matrix& dqkv);

 private:
  Eigen::Index heads_;
  const Matrix* qkv_ = nullptr;
  Matrix weights_;  // This stacks a square matrix for each sequence and head.
  Matrix dscores_;
  Matrix y_;
};

/// Looks tokens up in a table, and scores outputs against the same table.
class Embedding {
 public:
  Embedding(Eigen::Index entries, Eigen::Index width, Precision precision)
      : weight_{{entries, width}, precision} {}

  void visit_parameters(auto&& visit) { weight_.visit_as(visit, "weight"); }

  /// Adds the entry of each of `ids` to its row of `y`.
  void add_entries(std::span<const common::Token> ids, Matrix& y);
  void add_entries_backward(std::span<const common::Token> ids, const Matrix& dy);

  /// logits = x W^T
  void score(const Matrix& x, Matrix& logits);
  void score_backward(const Matrix& dlogits, Matrix& dx);

 private:
  Weights weight_;
  const Matrix* x_ = nullptr;
};

/// Returns the sum of -log softmax(logits)[target] over the rows, and replaces the logits by
/// `scale` times the gradient of that sum.
double cross_entropy(Matrix& logits, std::span<const common::Token> targets, float scale);

}  // namespace gpt
