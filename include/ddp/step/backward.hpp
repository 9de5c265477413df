#pragma once

#include <atomic>
#include <mutex>
#include <type_traits>

#include "ddp/detail/function_ref.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/named.hpp"
#include "ddp/step/value_guard.hpp"

namespace ddp {

class Backward;

namespace detail {

using GradientListener = FunctionRef<void(const TensorRef& gradient, bool is_used)>;

inline Backward make_backward(GradientListener listener, ValueLender* lender, float loss_scale);
inline bool has_read_loss_scale(const Backward& pass);

}  // namespace detail

/// A closure's link to its trainer, valid until the closure returns. It is not a template, so a
/// backward pass can live in a source file of its own.
class Backward {
 public:
  /// A pass that no trainer listens to, for running a backward pass alone, as a gradient check
  /// does.
  Backward() = default;

  // NOLINTBEGIN(cppcoreguidelines-missing-std-forward): arguments are named, never consumed.

  /// Says that this closure will not touch these gradients again, so they may travel now. Each
  /// argument is a gradient, a `Parameter`, a sub-model or a range of those. Any thread may call
  /// it.
  ///
  /// Throws for a gradient that is not the model's, or that was announced before. It is ignored
  /// for a tied tensor.
  template <class... Gradients>
  void ready(Gradients&&... gradients) {
    announce(/*are_used=*/true, gradients...);
  }

  /// As `ready`, for gradients that this closure does not touch at all. A parameter that every
  /// closure of a step says this of, on every rank, stays as it is, and so does its optimizer
  /// state. A tied tensor must be named once for each of its visits.
  template <class... Gradients>
  void unused(Gradients&&... gradients) {
    announce(/*are_used=*/false, gradients...);
  }

  /// Under `Zero3`, gathers the values of these `Parameter`s and sub-models, which then exist while
  /// the guard lives. Ranks may use different ones. It costs nothing at the other stages.
  template <class... Parts>
  ValueGuard use(Parts&&... parts) {
    if (lender_ == nullptr) return {};
    const std::lock_guard lock{mutex_};
    return detail::borrow_values(
        *lender_, [&](auto action) { detail::for_each_shard_handle(action, parts...); });
  }

  // NOLINTEND(cppcoreguidelines-missing-std-forward)

  /// The closure adds the derivative of this times its summed loss. It is a power of two.
  [[nodiscard]] float loss_scale() const {
    is_scale_read_.store(true, std::memory_order_relaxed);
    return loss_scale_;
  }

 private:
  friend Backward detail::make_backward(detail::GradientListener listener,
                                        detail::ValueLender* lender, float loss_scale);

  friend bool detail::has_read_loss_scale(const Backward& pass);

  static constexpr auto ignore = [](const detail::TensorRef& /*gradient*/, bool /*is_used*/) {};

  Backward(detail::GradientListener listener, detail::ValueLender* lender, float loss_scale)
      : listener_{listener}, lender_{lender}, loss_scale_{loss_scale} {}

  void announce(bool are_used, auto&... gradients) {
    [[maybe_unused]] const auto tell = [&](const detail::TensorRef& gradient) {
      listener_(gradient, are_used);
    };
    const std::lock_guard lock{mutex_};
    (detail::for_each_tensor_ref(gradients, tell), ...);
  }

  detail::GradientListener listener_ = ignore;
  detail::ValueLender* lender_ = nullptr;
  float loss_scale_ = 1;
  mutable std::atomic<bool> is_scale_read_ = false;
  std::mutex mutex_;
};

inline Backward detail::make_backward(GradientListener listener, ValueLender* lender,
                                      float loss_scale) {
  return {listener, lender, loss_scale};
}

inline bool detail::has_read_loss_scale(const Backward& pass) { return pass.is_scale_read_; }

/// One micro-batch: it adds to the gradients, and returns its `Loss`.
template <class F>
concept Closure = std::is_invocable_r_v<Loss, F&, Backward&>;

}  // namespace ddp
