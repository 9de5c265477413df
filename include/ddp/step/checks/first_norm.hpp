#pragma once

#include <cmath>
#include <cstddef>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "ddp/device/backend.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/policy/observer/concept.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Measures the norm of the gradient of this rank's first closure in a step, for observers. Each
/// bucket is read just after it was packed, so no copy of the gradient is kept.
class FirstNorm {
 public:
  explicit FirstNorm(Backend& backend) : backend_{&backend} {}

  /// Call it before the first closure.
  void start() {
    if (sum_.as<double>().empty()) {
      sum_ = backend_->space().allocate(sizeof(double));
      exact_sum_ = backend_->space().allocate(sizeof(ExactSum));
    }
    is_measuring_ = true;
    how_ = Store::assign;
    for (auto& kept : partials_) kept.second.second = {};
  }

  [[nodiscard]] bool is_measuring() const { return is_measuring_; }
  [[nodiscard]] bool has_measured() const { return count_.has_value(); }

  /// Adds a bucket, or one of its gradients, in the wire's type.
  void add(const Array& bucket) {
    if (!is_measuring_ || bucket.size == 0) return;
    const Segments elements = Segments::of(nullptr, bucket.data, bucket.size);
    is_exact_ = bucket.type == data_type_of<Fixed>();
    is_exact_ ? backend_->sum_squares_exactly(elements, exact_sum())
              : backend_->sum_squares(elements, bucket.type, sum(), how_);
    how_ = Store::add;
  }

  /// Copies a partial gradient, since its norm is that of the sum over the tensor group.
  void keep(std::size_t tensor, const Array& partial) {
    auto& [memory, copy] = partials_[tensor];
    if (memory.as<std::byte>().empty()) memory = backend_->space().allocate(partial.bytes().size());
    copy = {memory.as<std::byte>().data(), partial.size, partial.type};
    transfer(*backend_, partial, copy);
  }

  /// Call it after each closure, once its buckets have been added.
  void end_pass(const Loss& loss) {
    if (!std::exchange(is_measuring_, false)) return;
    if (is_exact_) backend_->close(exact_sum(), sum());
    count_ = loss.count;
  }

  /// Call it after the step, whose buckets held `scale` times the true sums. It is collective
  /// over `tensor_group`, which may be null.
  std::optional<FirstGradient> take(double scale, World* tensor_group) {
    const std::optional<double> count = std::exchange(count_, std::nullopt);
    if (!count) return std::nullopt;
    if (*count == 0) return FirstGradient{};
    double squares = 0;
    if (how_ == Store::add) MemorySpace{}.copy(sum_.as<std::byte>(), &squares, backend_->space());
    if (tensor_group != nullptr) squares = sum_over(*tensor_group, squares);
    return FirstGradient{.count = *count, .norm = std::sqrt(squares) / (scale * *count)};
  }

 private:
  [[nodiscard]] double sum_over(World& group, double squares) const {
    std::vector<double> terms;
    for (const auto& [tensor, kept] : partials_) {
      const std::vector<double> own = read_as_doubles(kept.second, backend_->space());
      terms.insert(terms.end(), own.begin(), own.end());
    }
    double total = group.sum(squares);
    for (const double x : group.sum(terms)) total += x * x;
    return total;
  }

  [[nodiscard]] double* sum() const { return sum_.as<double>().data(); }
  [[nodiscard]] ExactSum* exact_sum() const { return exact_sum_.as<ExactSum>().data(); }

  Backend* backend_;
  Memory sum_;
  Memory exact_sum_;
  bool is_measuring_ = false;
  bool is_exact_ = false;
  Store how_ = Store::assign;
  std::optional<double> count_;
  std::map<std::size_t, std::pair<Memory, Array>> partials_;  // By tensor.
};

}  // namespace ddp::detail
