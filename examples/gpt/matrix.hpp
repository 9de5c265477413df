#pragma once

#include <Eigen/Core>

#include <ddp/model/parameter.hpp>

namespace gpt {

/// Activations have a row for each token of the batch, sequence after sequence.
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

using Weights = ddp::Parameter<float>;

// A trainer moves a parameter into its arena, so these views are made afresh for each use.

inline Eigen::Map<Matrix> matrix(Weights& weights) {
  return {weights.value().data(), weights.shape()[0], weights.shape()[1]};
}

inline Eigen::Map<Matrix> matrix_grad(Weights& weights) {
  return {weights.grad().data(), weights.shape()[0], weights.shape()[1]};
}

inline Eigen::Map<Eigen::RowVectorXf> row(Weights& weights) {
  return {weights.value().data(), weights.size()};
}

inline Eigen::Map<Eigen::RowVectorXf> row_grad(Weights& weights) {
  return {weights.grad().data(), weights.size()};
}

}  // namespace gpt
