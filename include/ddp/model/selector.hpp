#pragma once

#include <concepts>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "ddp/detail/annotations.hpp"
#include "ddp/model/shape.hpp"

namespace ddp {

/// Chooses some of a model's tensors. A tied tensor is chosen if any of its names is.
class Selector {
 public:
  // NOLINTBEGIN(google-explicit-constructor): programs pass a pattern or a function directly.

  /// Chooses the tensors whose whole name matches `pattern`. A `*` stands for any text, dots
  /// included.
  template <std::convertible_to<std::string_view> Text>
  Selector(const Text& pattern) : pattern_{std::string_view{pattern}} {}

  /// Chooses the tensors for which `function(name, shape)` is true.
  template <std::predicate<const std::string&, const Shape&> Function>
  Selector(Function function) : function_{std::move(function)} {}

  // NOLINTEND(google-explicit-constructor)

  /// Returns whether it chooses the tensor with this name and shape.
  [[nodiscard]] DDP_DECL bool matches(const std::string& name, const Shape& shape) const;
  /// Returns the pattern, which is empty if a function chooses.
  [[nodiscard]] const std::string& pattern() const { return pattern_; }

 private:
  std::string pattern_;
  std::function<bool(const std::string&, const Shape&)> function_;
};

}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/model/impl/selector.ipp"
#endif
