#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>

#include <Eigen/Core>

#include "ddp/half.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/split.hpp"

#include "examples/gpt/matrix.hpp"

namespace gpt {

/// The type in which weights and their gradients are kept.
enum class Precision : std::uint8_t { fp32, bf16, fp16 };

/// Views a tensor as a matrix of `float`s, which a CPU multiplies fast. A 16-bit tensor is copied,
/// and writes to the copy are rounded back into the tensor when the view is destroyed.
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
  /// Views the same elements as one row.
  Eigen::Map<Eigen::RowVectorXf> row{matrix.data(), matrix.size()};
};

/// A trainable matrix or vector. A trainer moves its memory, so take a new view for each use.
class Weights {
 public:
  Weights(const ddp::Shape& shape, Precision precision, float fill = 0);

  void visit_as(auto& visit, std::string_view name, const ddp::ParameterOptions& options = {},
                const std::optional<ddp::Mark>& mark = std::nullopt) {
    std::visit(
        [&](auto& parameter) {
          mark ? visit(name, parameter, options, *mark) : visit(name, parameter, options);
        },
        parameter_);
  }

  [[nodiscard]] FloatView value();
  [[nodiscard]] FloatView grad();

 private:
  std::variant<ddp::Parameter<float>, ddp::Parameter<ddp::bfloat16>, ddp::Parameter<ddp::float16>>
      parameter_;
};

}  // namespace gpt
