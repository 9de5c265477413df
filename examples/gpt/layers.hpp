/// The layers of a transformer, each with its derivative.
///
/// `forward` keeps what `backward` needs in a `Saved`, of which a pipeline has one for each
/// micro-batch in flight. Its input must stay unchanged until then. `backward`
/// takes dy, the loss's gradient at the layer's output. It adds to the gradients of the layer's
/// weights, and gives dx, the gradient at the layer's input.
#pragma once

#include <optional>
#include <span>

#include <Eigen/Core>

#include <ddp/model/parameter.hpp>
#include <ddp/model/split.hpp>
#include <ddp/step/backward.hpp>

#include "examples/common/batch.hpp"
#include "examples/gpt/dimension.hpp"
#include "examples/gpt/matrix.hpp"
#include "examples/gpt/weights.hpp"

namespace gpt {

inline constexpr ddp::ParameterOptions no_decay{.weight_decay = false};

/// What a layer keeps if its backward pass needs only its input.
struct Saved {
  const Matrix* x = nullptr;
  Matrix y;
};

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

  const Matrix& forward(const Matrix& x, Saved& saved);
  /// The weights' gradients are computed when the pipeline's schedule says.
  void backward(const Matrix& dy, Matrix& dx, const Saved& saved, ddp::Backward& pass);

 private:
  void add_gradients(const Matrix& x, const Matrix& dy);

  Dimension inputs_;
  Dimension outputs_;
  Weights weight_;
  Weights bias_;
};

/// Normalizes each row to mean 0 and variance 1, and then applies a learned scale and shift.
class LayerNorm {
 public:
  struct Saved {
    Matrix normalised;
    Eigen::VectorXf inverse_deviation;
    Matrix y;
  };

  LayerNorm(Eigen::Index width, Precision precision)
      : weight_{{width}, precision, 1}, bias_{{width}, precision} {}

  void visit_parameters(auto&& visit) {
    weight_.visit_as(visit, "weight", no_decay);
    bias_.visit_as(visit, "bias", no_decay);
  }

  const Matrix& forward(const Matrix& x, Saved& saved);
  /// Adds to `dx`, since the residual stream brings a gradient of its own.
  void backward(const Matrix& dy, Matrix& dx, const Saved& saved);

 private:
  Weights weight_;
  Weights bias_;
};

/// GPT-2's activation: y = x/2 (1 + tanh(sqrt(2/pi) (x + 0.044715 x^3))).
const Matrix& gelu(const Matrix& x, Saved& saved);
/// Turns dy into dx in place.
void gelu_backward(Matrix& gradient, const Saved& saved);

/// Each token averages the values of itself and of the tokens before it, weighted by how well its
/// query matches their keys. The input's columns are the queries, the keys and the values, each
/// cut into `heads` parts that attend independently.
class CausalAttention {
 public:
  struct Saved {
    const Matrix* qkv = nullptr;
    Matrix weights;  // This stacks a square matrix for each sequence and head.
    Matrix y;
  };

  explicit CausalAttention(Eigen::Index heads) : heads_{heads} {}

  const Matrix& forward(const Matrix& qkv, Eigen::Index length, Saved& saved) const;
  void backward(const Matrix& dy, Matrix& dqkv, const Saved& saved);

 private:
  Eigen::Index heads_;
  Matrix dscores_;
};

/// Looks tokens up in a table, and scores outputs against the same table.
class Embedding {
 public:
  Embedding(Eigen::Index entries, Eigen::Index width, Precision precision,
            const std::optional<ddp::Mark>& mark = std::nullopt)
      : weight_{{entries, width}, precision}, mark_{mark} {}

  void visit_parameters(auto&& visit) { weight_.visit_as(visit, "weight", {}, mark_); }

  /// Adds the entry of each of `ids` to its row of `y`.
  void add_entries(std::span<const common::Token> ids, Matrix& y);
  void add_entries_backward(std::span<const common::Token> ids, const Matrix& dy);

  /// logits = x W^T
  void score(const Matrix& x, Matrix& logits);
  void score_backward(const Matrix& dlogits, const Matrix& x, Matrix& dx);

 private:
  Weights weight_;
  std::optional<ddp::Mark> mark_;
};

/// Returns the sum of -log softmax(logits)[target] over the rows, and replaces the logits by
/// `scale` times the gradient of that sum.
double cross_entropy(Matrix& logits, std::span<const common::Token> targets, float scale);

}  // namespace gpt
