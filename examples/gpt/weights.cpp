#include "examples/gpt/weights.hpp"

#include <algorithm>
#include <cstddef>
#include <span>
#include <type_traits>
#include <variant>

#include "ddp/convert.hpp"

namespace gpt {
namespace {

float* as_floats(std::span<float> elements, Eigen::ArrayXf& /*copy*/) { return elements.data(); }

template <class Half>
float* as_floats(std::span<Half> elements, Eigen::ArrayXf& copy) {
  copy.resize(std::ssize(elements));
  ddp::convert(elements, std::span{copy.data(), elements.size()});
  return copy.data();
}

}  // namespace

template <class T>
FloatView::FloatView(std::span<T> elements, const ddp::Shape& shape, bool is_written)
    : matrix{as_floats(elements, copy_), shape.size() / shape.extents().back(),
             shape.extents().back()} {
  if constexpr (!std::is_same_v<T, float>) {
    if (is_written) write_back_ = elements;
  }
}

FloatView::~FloatView() {  // NOLINT(bugprone-exception-escape): the sizes agree.
  const std::span floats{copy_.data(), static_cast<std::size_t>(copy_.size())};
  if (const auto* to = std::get_if<1>(&write_back_)) ddp::convert(floats, *to);
  if (const auto* to = std::get_if<2>(&write_back_)) ddp::convert(floats, *to);
}

Weights::Weights(const ddp::Shape& shape, Precision precision, float fill) {
  if (precision == Precision::fp32) parameter_ = ddp::Parameter<float>{shape};
  if (precision == Precision::bf16) parameter_ = ddp::Parameter<ddp::bfloat16>{shape};
  if (precision == Precision::fp16) parameter_ = ddp::Parameter<ddp::float16>{shape};
  if (fill != 0)
    std::visit([&](auto& parameter) { std::ranges::fill(parameter.value(), fill); }, parameter_);
}

FloatView Weights::value() {
  return std::visit(
      [](auto& parameter) { return FloatView{parameter.value(), parameter.shape(), false}; },
      parameter_);
}

FloatView Weights::grad() {
  return std::visit(
      [](auto& parameter) { return FloatView{parameter.grad(), parameter.shape(), true}; },
      parameter_);
}

}  // namespace gpt
