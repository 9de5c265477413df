#pragma once

#include <cmath>
#include <cstddef>
#include <span>
#include <vector>

#include <Eigen/Core>

#include <ddp/model/parameter.hpp>
#include <ddp/step/backward.hpp>
#include <ddp/step/loss.hpp>

namespace bench {

struct MlpShape {
  std::size_t depth = 0;
  Eigen::Index width = 0;
  Eigen::Index batch = 0;
};

/// Square layers with ReLUs, on one fixed batch. The loss is half the squared output.
class Mlp {
 public:
  explicit Mlp(const MlpShape& shape)
      : shape_{shape},
        layers_(shape.depth, ddp::Parameter<float>{{shape.width, shape.width}}),
        signals_(shape.depth + 1, Eigen::MatrixXf::Random(shape.width, shape.batch)) {
    // This scale keeps the activations from shrinking into subnormal numbers, which are slow.
    const float scale = std::sqrt(6.0F / static_cast<float>(shape.width));
    for (auto& layer : layers_)
      matrix(layer.value()) = Eigen::MatrixXf::Random(shape.width, shape.width) * scale;
  }

  void visit_parameters(auto&& visit) { visit("layers", layers_); }

  void forward(ddp::Backward& pass) {
    for (std::size_t i = 0; i < shape_.depth; ++i) {
      const auto in_use = pass.use(layers_[i]);
      signals_[i + 1].noalias() = matrix(layers_[i].value()) * signals_[i];
      signals_[i + 1] = signals_[i + 1].cwiseMax(0);
    }
  }

  ddp::Loss backward(ddp::Backward& pass, bool announces = true) {
    error_ = signals_.back();
    for (std::size_t i = shape_.depth; i-- > 0;) {
      const auto in_use = pass.use(layers_[i]);
      masked_ = error_.array() * (signals_[i + 1].array() > 0).cast<float>();
      matrix(layers_[i].grad()).noalias() += masked_ * signals_[i].transpose();
      if (announces) pass.ready(layers_[i]);
      if (i > 0) error_.noalias() = matrix(layers_[i].value()).transpose() * masked_;
    }
    return {.count = shape_.batch};
  }

 private:
  [[nodiscard]] Eigen::Map<Eigen::MatrixXf> matrix(std::span<float> elements) const {
    return {elements.data(), shape_.width, shape_.width};
  }

  MlpShape shape_;
  std::vector<ddp::Parameter<float>> layers_;
  std::vector<Eigen::MatrixXf> signals_;
  Eigen::MatrixXf error_;
  Eigen::MatrixXf masked_;
};

}  // namespace bench
