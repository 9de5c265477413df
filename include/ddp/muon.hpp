/// `Muon`, which computes with Eigen.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

#include <Eigen/Core>

#include "ddp/count.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/device/cpu/cpu.hpp"
#include "ddp/device/ieee_mode.hpp"
#include "ddp/error.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/role.hpp"

namespace ddp {
namespace detail {

/// Adds `factor * a * b` to `to`, with the inner dimension in panels. Eigen would cut it by the
/// size of the processor's cache, and replicas on different processors would then round
/// differently.
void add_product(auto&& to, float factor, const auto& a, const auto& b) {  // NOLINT(*-std-forward)
  constexpr Eigen::Index panel = 128;
  for (Eigen::Index start = 0; start < a.cols(); start += panel) {
    const Eigen::Index size = std::min(panel, a.cols() - start);
    to.noalias() += factor * a.middleCols(start, size) * b.middleRows(start, size);
  }
}

/// Adds `factor * m * m^T` to a symmetric matrix. It computes the lower half, and copies the upper.
template <class Matrix>
void add_gram_matrix(Matrix& to, float factor, const Matrix& m) {
  constexpr Eigen::Index panel = 96;
  for (Eigen::Index start = 0; start < m.rows(); start += panel) {
    const Eigen::Index below = m.rows() - start;
    const Eigen::Index size = std::min(panel, below);
    add_product(to.block(start, start, below, size), factor, m.middleRows(start, below),
                m.middleRows(start, size).transpose());
  }
  to.template triangularView<Eigen::StrictlyUpper>() = to.transpose();
}

/// Moves the singular values of `x` toward 1, by Muon's Newton-Schulz iteration. `x` should have no
/// more rows than columns, so that its Gram matrix is the smaller of the two.
template <class Matrix>
void orthogonalize(Matrix& x, const std::array<float, 3>& coefficients, double eps, int steps) {
  const auto [a, b, c] = coefficients;
  // The squares of a tiny or huge gradient need the range of a `double`.
  x /= static_cast<float>(std::max(x.template cast<double>().norm(), eps));
  Matrix gram(x.rows(), x.rows());
  Matrix polynomial(x.rows(), x.rows());
  Matrix next(x.rows(), x.cols());
  for (int step = 0; step < steps; ++step) {
    gram.setZero();
    add_gram_matrix(gram, 1, x);
    polynomial = b * gram;
    polynomial.diagonal().array() += a;
    add_gram_matrix(polynomial, c, gram);
    next.setZero();
    add_product(next, 1, polynomial, x);
    x.swap(next);
  }
}

}  // namespace detail

/// How `Muon` scales the learning rate of a matrix with r rows and c columns.
enum class MuonRate : std::uint8_t {
  /// The factor is sqrt(max(1, r / c)).
  original,
  /// The factor is 0.2 sqrt(max(r, c)), so that a rate which was tuned for AdamW serves.
  match_rms_adamw,
  /// The factor is sqrt(r / c).
  spectral_unclamped,
};

/// Computes what `torch.optim.Muon` does, but iterates in `float`. It updates each matrix along its
/// momentum, made nearly orthogonal. Give the other tensors to `AdamW`, with `ParameterGroups`.
///
/// A tensor of three dimensions is a stack of matrices. One of four or more is a convolution's
/// weight, and counts as a matrix with a row for each output channel.
struct Muon {
  using Role = role::Optimizer;
  using Device = Cpu;

  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients{3.4445, -4.7750, 2.0315};
  double eps = 1e-7;
  Count ns_steps = 5;
  MuonRate adjust_lr_fn = MuonRate::original;
  /// Makes a tensor of three dimensions a convolution's weight too, as that of a `Conv1d` is.
  bool flatten = false;

  static constexpr std::array<std::string_view, 1> state_names{"momentum_buffer"};

  /// Returns the constants that `update_tensor` needs in this step. Throws if an option is invalid.
  [[nodiscard]] std::array<double, 11> coefficients(const UpdateContext& context) const {
    detail::require_non_negative("weight_decay", weight_decay);
    detail::require_fraction("momentum", momentum);
    if (eps < std::numeric_limits<float>::min())
      detail::throw_error("Muon's eps must be at least 1.2e-38, not ", eps);
    if (ns_steps < 0 || ns_steps > 99)
      detail::throw_error("ns_steps must be from 0 to 99, not ", ns_steps);
    const double keep = context.weight_decay ? 1 - context.lr * weight_decay : 1;
    const double of_grad = nesterov ? 1 - momentum : 0;
    const auto [a, b, c] = ns_coefficients;
    // The last three are numbers too, so that the ranks compare them.
    return {context.lr,
            keep,
            1 - momentum,
            of_grad,
            a,
            b,
            c,
            eps,
            static_cast<double>(ns_steps),
            static_cast<double>(adjust_lr_fn),
            flatten ? 1.0 : 0.0};
  }

  /// Throws if a tensor has fewer than two dimensions.
  static void check_tensor(std::string_view name, const Shape& shape) {
    if (shape.extents().size() >= 2) return;
    detail::throw_error("ddp::Muon updates matrices, but ", detail::Quoted{name}, " has the shape ",
                        detail::text_of(shape.extents()),
                        "; give it to ddp::AdamW with ddp::ParameterGroups, or give a flat buffer "
                        "its shape with ddp::HostSpan");
  }

  /// Updates one `WholeTensor`.
  template <class Tensor>
  void update_tensor(Tensor& tensor) const {
    using T = typename Tensor::Number;
    using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic>;
    const detail::IeeeMode mode;
    const auto [rate, keep, alpha, of_grad, a, b, c, least_norm, steps, rule, is_flat] =
        tensor.coefficients;

    const auto [mean] = tensor.state;
    for (std::size_t i = 0; i < mean.size(); ++i) {
      mean[i] += (tensor.grad[i] - mean[i]) * static_cast<T>(alpha);
      tensor.grad[i] = mean[i] + (tensor.grad[i] - mean[i]) * static_cast<T>(of_grad);
    }

    const bool is_stack = tensor.shape.extents().size() == 3 && is_flat == 0;
    const std::int64_t rows = tensor.shape[is_stack ? 1 : 0];
    const std::int64_t size = tensor.shape.size() / (is_stack ? tensor.shape[0] : 1);
    const std::int64_t columns = size / rows;
    const auto step = static_cast<float>(rate * rate_factor(rows, columns));

    // The iteration commutes with transposing and with permuting columns, so the order in memory
    // only says which extent runs fastest.
    const std::int64_t fast = tensor.order == Order::column_major ? rows : columns;
    const std::int64_t slow = size / fast;
    Eigen::MatrixXf x;
    for (std::int64_t start = 0; start < tensor.shape.size(); start += size) {
      const Eigen::Map<const Matrix> direction{tensor.grad.data() + start, fast, slow};
      x = direction.template cast<float>();
      if (fast > slow) x.transposeInPlace();
      detail::orthogonalize(x,
                            {static_cast<float>(a), static_cast<float>(b), static_cast<float>(c)},
                            least_norm, static_cast<int>(steps));
      if (fast > slow) x.transposeInPlace();
      // Each pass has one operation, so the result cannot depend on how the values are aligned.
      Eigen::Map<Matrix> value{tensor.value.data() + start, fast, slow};
      x *= step;
      value *= static_cast<T>(keep);
      value -= x.cast<T>();
    }
  }

 private:
  [[nodiscard]] double rate_factor(std::int64_t rows, std::int64_t columns) const {
    const double ratio = static_cast<double>(rows) / static_cast<double>(columns);
    if (adjust_lr_fn == MuonRate::match_rms_adamw)
      return 0.2 * std::sqrt(static_cast<double>(std::max(rows, columns)));
    return std::sqrt(adjust_lr_fn == MuonRate::original ? std::max(1.0, ratio) : ratio);
  }
};

}  // namespace ddp
