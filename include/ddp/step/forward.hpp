#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/error.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/stage_pass.hpp"

namespace ddp {

class TorchStage;

/// A forward function's link to its trainer, for one micro-batch on one stage of a pipeline. It is
/// valid as long as the pass's backward function, which may so capture it.
class Forward : public detail::StagePass {
 public:
  Forward(const Forward&) = delete;
  Forward& operator=(const Forward&) = delete;
  ~Forward() = default;

  /// Adds to the micro-batch's loss. Only the last stage may call it.
  void report(const Loss& loss) {
    if (!is_last())
      detail::throw_error("stage ", stage(), " called report(), which only the last stage may do");
    if (has_ended_)
      detail::throw_error("report() belongs in the forward function, not the backward one");
    if (!detail::is_non_negative(loss.count))
      detail::throw_error("a loss's count must be finite and at least 0, not ", double{loss.count});
    loss_.sum += loss.sum;
    loss_.count += loss.count;
  }

  /// Returns whether the pass is one of `Trainer::evaluate`, so that no backward pass follows.
  [[nodiscard]] bool is_evaluation() const { return is_evaluation_; }

  /// Works as `Backward::loss_scale` does, for a loss whose gradient the forward pass computes.
  [[nodiscard]] float loss_scale() const { return backward_->loss_scale(); }

  /// Works as `Backward::use` does. The guard must end within the forward function.
  template <class... Parts>
  ValueGuard use(Parts&&... parts) {
    return backward_->use(std::forward<Parts>(parts)...);
  }

 private:
  friend detail::PipelinePass;
  friend TorchStage;

  Forward(detail::StagePort& port, Backward& backward, bool is_evaluation, int gpu)
      : StagePass{&port}, backward_{&backward}, is_evaluation_{is_evaluation}, gpu_{gpu} {}

  Backward* backward_;
  bool is_evaluation_;
  int gpu_;  // It is the trainer's, or `MemorySpace::host`.
  Loss loss_;
  bool has_ended_ = false;
};

namespace detail {

using BackwardFunction = std::function<void(Backward&)>;
using ForwardFunction = FunctionRef<BackwardFunction(Forward&)>;

/// Calls a program's forward function, and erases the type of its result, which may be move-only.
template <class F>
BackwardFunction call_forward(F& forward, Forward& pass) {
  using Result = std::remove_cvref_t<std::invoke_result_t<F&, Forward&>>;
  if constexpr (std::is_invocable_v<Result&, Backward&>) {
    static_assert(!std::same_as<std::invoke_result_t<Result&, Backward&>, Loss>,
                  "ddp: a backward function returns nothing. Give the loss to pass.report() in "
                  "the forward function of the last stage.");
    return [kept = std::make_shared<Result>(forward(pass))](Backward& back) { (*kept)(back); };
  } else {
    static_assert(never<F>,
                  "ddp: a forward function must return its backward function, as in `return "
                  "[&, saved = std::move(saved)](ddp::Backward& back) { ... };`.");
    return {};
  }
}

}  // namespace detail
}  // namespace ddp
