#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <variant>

#include <Eigen/Core>

#include "ddp/half.hpp"
#include "ddp/model/parameter.hpp"

#include "examples/gpt/matrix.hpp"

namespace gpt {

/// The type in which weights and their gradients are kept.
enum class Precision : std::uint8_t { fp32, bf16, fp16 };

/// A tensor as a matrix of `float`s, which is what a CPU multiplies fast. For a 16-bit tensor it is
/// a copy, and what is written to it is rounded back when the view ends.
class FloatView {
  Eigen::ArrayXf copy_;
  std::variant<std::monostate, std::span<ddp::bfloat16>, std::span<ddp::float16>> write_back_;

 public:
  template <class T>
  FloatView(std::span<T> elements, const ddp::Shape& shape, bool is_written);
  FloatView(const FloatView&) = delete;
  FloatView& operator=(const FloatView&) = delete;
  ~FloatView();

  Eigen::Map<Matrix> matrix;
  /// The same elements, in one row.
  Eigen::Map<Eigen::RowVectorXf> row{matrix.data(), matrix.size()};
};

/// A trained matrix or vector. A trainer moves it, so take its views afresh for each use.
class Weights {
 public:
  Weights(const ddp::Shape& shape, Precision precision, float fill = 0);

  void visit_as(auto& visit, std::string_view name, const ddp::ParameterOptions& options = {}) {
    std::visit([&](auto& parameter) { visit(name, parameter, options); }, parameter_);
  }

  [[nodiscard]] FloatView value();
  [[nodiscard]] FloatView grad();

 private:
  std::variant<ddp::Parameter<float>, ddp::Parameter<ddp::bfloat16>, ddp::Parameter<ddp::float16>>
      parameter_;
};

}  // namespace gpt
