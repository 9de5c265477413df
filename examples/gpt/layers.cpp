#include "examples/gpt/layers.hpp"

#include <cmath>
#include <span>

#include <Eigen/Core>

#include "examples/common/batch.hpp"
#include "examples/gpt/matrix.hpp"

namespace gpt {
namespace {

using Eigen::Index;

constexpr float layer_norm_epsilon = 1e-5F;
constexpr float gelu_scale = 0.7978845608F;  // sqrt(2 / pi)
constexpr float gelu_cubic = 0.044715F;

/// The part of a matrix of activations that one sequence and one head use.
struct Head {
  Index first_row;
  Index first_column;
  Index length;
  Index width;

  /// `section` picks the queries (0), the keys (1) or the values (2) of a matrix that has all
  /// three.
  [[nodiscard]] auto of(auto& activations, Index section = 0) const {
    return activations.block(first_row, section * (activations.cols() / 3) + first_column, length,
                             width);
  }
};

/// Calls `action(head, number)` for each head of each sequence in `y`.
void for_each_head(const Matrix& y, Index length, Index heads, const auto& action) {
  const Index width = y.cols() / heads;
  for (Index i = 0; i < y.rows() / length * heads; ++i) {
    action(Head{i / heads * length, i % heads * width, length, width}, i);
  }
}

/// Row t becomes the softmax of `scale` times its first t + 1 entries, followed by zeros.
void causal_softmax(Eigen::Ref<Matrix> scores, float scale) {
  const Index length = scores.rows();
  for (Index t = 0; t < length; ++t) {
    auto visible = scores.row(t).head(t + 1).array();
    visible = (visible - visible.maxCoeff()) * scale;
    scores.row(t).tail(length - t - 1).setZero();
  }
  scores = scores.array().exp();  // One call for all rows vectorizes better than short rows.
  for (Index t = 0; t < length; ++t) {
    scores.row(t).tail(length - t - 1).setZero();
    scores.row(t) *= 1 / scores.row(t).sum();
  }
}

}  // namespace

const Matrix& Linear::forward(const Matrix& x, Saved& saved) {
  saved.x = &x;
  const FloatView bias = bias_.value();
  saved.y.resize(x.rows(), bias.row.size());
  for (auto y : saved.y.rowwise()) y = bias.row;
  if (inputs_.split && inputs_.split->offset() > 0) saved.y.setZero();  // One rank adds the bias.
  saved.y.noalias() += x * weight_.value().matrix;
  inputs_.finish_sum(saved.y);
  return saved.y;
}

void Linear::backward(const Matrix& dy, Matrix& dx, const Saved& saved, ddp::Backward& pass) {
  if (pass.puts_off_work()) {  // The next layer will overwrite dy, so the work needs a copy.
    pass.later([this, &saved, copy = dy] { add_gradients(*saved.x, copy); });
  } else {
    add_gradients(*saved.x, dy);
  }
  dx.noalias() = dy * weight_.value().matrix.transpose();
  outputs_.finish_sum(dx);
}

void Linear::add_gradients(const Matrix& x, const Matrix& dy) {
  weight_.grad().matrix.noalias() += x.transpose() * dy;
  FloatView dbias = bias_.grad();
  for (const auto dy_row : dy.rowwise()) dbias.row += dy_row;
}

const Matrix& LayerNorm::forward(const Matrix& x, Saved& saved) {
  const FloatView weight = weight_.value(), bias = bias_.value();
  saved.normalised.resizeLike(x);
  saved.y.resizeLike(x);
  saved.inverse_deviation.resize(x.rows());
  for (Index t = 0; t < x.rows(); ++t) {
    auto n = saved.normalised.row(t).array();
    n = x.row(t).array() - x.row(t).mean();
    saved.inverse_deviation[t] = 1 / std::sqrt(n.square().mean() + layer_norm_epsilon);
    n *= saved.inverse_deviation[t];
    saved.y.row(t) = n * weight.row.array() + bias.row.array();
  }
  return saved.y;
}

void LayerNorm::backward(const Matrix& dy, Matrix& dx, const Saved& saved) {
  const FloatView weight = weight_.value();
  FloatView dweight = weight_.grad(), dbias = bias_.grad();
  for (Index t = 0; t < dy.rows(); ++t) {
    const auto n = saved.normalised.row(t).array();
    dweight.row.array() += dy.row(t).array() * n;
    dbias.row += dy.row(t);
    // Normalization is invariant to shifting and scaling its input, so dx has no component in
    // either direction.
    const auto dn = dy.row(t).array() * weight.row.array();
    dx.row(t).array() += (dn - dn.mean() - n * (dn * n).mean()) * saved.inverse_deviation[t];
  }
}

const Matrix& gelu(const Matrix& x, Saved& saved) {
  saved.x = &x;
  saved.y =
      0.5F * x.array() * (1 + (gelu_scale * (x.array() + gelu_cubic * x.array().cube())).tanh());
  return saved.y;
}

void gelu_backward(Matrix& gradient, const Saved& saved) {
  Eigen::Array<float, 1, Eigen::Dynamic> tanh;
  for (Index t = 0; t < gradient.rows(); ++t) {
    const auto x = saved.x->row(t).array();
    tanh = (gelu_scale * (x + gelu_cubic * x.cube())).tanh();
    const auto inner_slope = gelu_scale * (1 + 3 * gelu_cubic * x.square());
    gradient.row(t).array() *= 0.5F * (1 + tanh + x * (1 - tanh.square()) * inner_slope);
  }
}

const Matrix& CausalAttention::forward(const Matrix& qkv, Index length, Saved& saved) const {
  saved.qkv = &qkv;
  saved.y.resize(qkv.rows(), qkv.cols() / 3);
  saved.weights.resize(qkv.rows() * heads_, length);
  for_each_head(saved.y, length, heads_, [&](const Head& head, Index number) {
    auto weights = saved.weights.middleRows(number * length, length);
    weights.noalias() = head.of(qkv, 0) * head.of(qkv, 1).transpose();
    causal_softmax(weights, 1 / std::sqrt(static_cast<float>(head.width)));
    head.of(saved.y).noalias() = weights * head.of(qkv, 2);
  });
  return saved.y;
}

void CausalAttention::backward(const Matrix& dy, Matrix& dqkv, const Saved& saved) {
  const Matrix& qkv = *saved.qkv;
  const Index length = saved.weights.cols();
  dqkv.resizeLike(qkv);
  for_each_head(saved.y, length, heads_, [&](const Head& head, Index number) {
    const auto weights = saved.weights.middleRows(number * length, length);
    head.of(dqkv, 2).noalias() = weights.transpose() * head.of(dy);

    // The softmax's backward pass is dscore = weight * (dweight - the weighted mean of the row's
    // dweights).
    const float scale = 1 / std::sqrt(static_cast<float>(head.width));
    dscores_.noalias() = head.of(dy) * head.of(qkv, 2).transpose();
    for (Index t = 0; t < length; ++t) {
      const float mean = dscores_.row(t).dot(weights.row(t));
      dscores_.row(t) = scale * weights.row(t).array() * (dscores_.row(t).array() - mean);
    }

    head.of(dqkv, 0).noalias() = dscores_ * head.of(qkv, 1);
    head.of(dqkv, 1).noalias() = dscores_.transpose() * head.of(qkv, 0);
  });
}

void Embedding::add_entries(std::span<const common::Token> ids, Matrix& y) {
  const FloatView table = weight_.value();
  for (Index t = 0; const common::Token id : ids) y.row(t++) += table.matrix.row(id);
}

void Embedding::add_entries_backward(std::span<const common::Token> ids, const Matrix& dy) {
  FloatView dtable = weight_.grad();
  for (Index t = 0; const common::Token id : ids) dtable.matrix.row(id) += dy.row(t++);
}

void Embedding::score(const Matrix& x, Matrix& logits) {
  logits.noalias() = x * weight_.value().matrix.transpose();
}

void Embedding::score_backward(const Matrix& dlogits, const Matrix& x, Matrix& dx) {
  weight_.grad().matrix.noalias() += dlogits.transpose() * x;
  dx.noalias() = dlogits * weight_.value().matrix;
}

double cross_entropy(Matrix& logits, std::span<const common::Token> targets, float scale) {
  double loss = 0;
  for (Index t = 0; const common::Token target : targets) {
    auto scores = logits.row(t++).array();
    scores -= scores.maxCoeff();
    const float target_score = scores[target];
    scores = scores.exp();
    const float total = scores.sum();
    loss += std::log(total) - target_score;
    scores *= scale / total;  // The gradient is softmax(logits) - one_hot(target).
    scores[target] -= scale;
  }
  return loss;
}

}  // namespace gpt
