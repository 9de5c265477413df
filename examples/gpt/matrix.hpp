#pragma once

#include <Eigen/Core>

namespace gpt {

/// Activations have a row for each token of the batch, sequence after sequence.
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

}  // namespace gpt
