#pragma once

#include <cstddef>
#include <mutex>
#include <span>
#include <type_traits>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/meta.hpp"
#include "ddp/model/name.hpp"
#include "ddp/model/parameter.hpp"
#include "ddp/model/storage.hpp"
#include "ddp/model/tensor.hpp"
#include "ddp/model/visitor.hpp"
#include "ddp/step/loss.hpp"

namespace ddp {

/// A closure's link to its trainer, valid until the closure returns. It is not a template, so a
/// backward pass can live in a source file of its own.
class Backward {
 public:
  using Listener = detail::FunctionRef<void(std::span<const std::byte> gradient)>;

  /// A pass that no trainer listens to, for running a backward pass alone, as a gradient check
  /// does.
  Backward() = default;

  /// Trainers make these.
  Backward(Listener listener, float loss_scale) : listener_{listener}, loss_scale_{loss_scale} {}

  /// Says that this closure will not touch these gradients again, so they may travel now. Each
  /// argument is a gradient, a `Parameter`, or a whole sub-model. Any thread may call it.
  ///
  /// Throws for a gradient that is not the model's, or that was announced before. It is ignored
  /// for a tied tensor.
  template <class... Gradients>
  void ready(Gradients&&... gradients) {  // NOLINT(cppcoreguidelines-missing-std-forward)
    const std::lock_guard lock{mutex_};
    (announce(gradients), ...);
  }

  /// The closure adds the derivative of this times its summed loss. It is a power of two.
  [[nodiscard]] float loss_scale() const { return loss_scale_; }

 private:
  template <class G>
  void announce(G& gradient) {
    if constexpr (detail::is_parameter<std::remove_const_t<G>>) {
      listener_(std::as_bytes(gradient.grad()));
    } else if constexpr (Model<G>) {
      detail::ModelRef{gradient}.walk(
          [&](const detail::Name& /*name*/, const detail::Tensor& tensor) {
            listener_(tensor.grad);
          });
    } else if constexpr (detail::Describable<G>) {
      listener_(std::as_bytes(detail::storage_of(gradient).elements()));
    } else {
      static_assert(detail::never<G>,
                    "ddp: ready(...) takes gradients as they were given to visit, ddp::Parameters, "
                    "and sub-models. For Eigen objects, include <ddp/eigen.hpp>.");
    }
  }

  static constexpr auto ignore = [](std::span<const std::byte> /*gradient*/) {};

  Listener listener_ = ignore;
  float loss_scale_ = 1;
  std::mutex mutex_;
};

/// One micro-batch: it adds to the gradients, and returns its `Loss`.
template <class F>
concept Closure = std::is_invocable_r_v<Loss, F&, Backward&>;

}  // namespace ddp
