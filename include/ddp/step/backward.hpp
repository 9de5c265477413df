#pragma once

#include <atomic>
#include <concepts>
#include <cstdint>
#include <memory>
#include <mutex>
#include <type_traits>
#include <utility>

#include "ddp/detail/function_ref.hpp"
#include "ddp/model/shard_handle.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/stage_pass.hpp"
#include "ddp/step/tensor_ref.hpp"

namespace ddp {

namespace detail {

class Reducer;       // NOLINT(*-virtual-class-destructor): it is final.
class PipelinePass;  // NOLINT(*-virtual-class-destructor): it is final.
class ShardedStore;

/// The side of `Reducer` (step/reducer.hpp) that a `Backward` calls. It is an interface so that a
/// model's own source file need not include the trainer.
class ReadyListener {
 public:
  virtual void mark_ready(const TensorRef& gradient, bool is_used) = 0;

 protected:
  ReadyListener() = default;
  ReadyListener(const ReadyListener&) = default;
  ReadyListener& operator=(const ReadyListener&) = default;
  ~ReadyListener() = default;
};

/// The side of `ShardedStore` (step/store/sharded_store.hpp) that makes values exist under `Zero3`.
class ValueGatherer {
 public:
  /// Calls its argument with the handle of each `Parameter` that is wanted.
  using List = FunctionRef<void(FunctionRef<void(const ShardHandle&)>)>;

  /// Returns a number for `release`.
  virtual std::uint64_t gather(List list) = 0;
  virtual void release(std::uint64_t use) noexcept = 0;

  /// Lets the next `gather` release the values. Until then, `resume` gets them back at no cost.
  virtual void pause(std::uint64_t use) = 0;
  /// Returns false if the values have been released.
  virtual bool resume(std::uint64_t use) = 0;

 protected:
  ValueGatherer() = default;
  ValueGatherer(const ValueGatherer&) = default;
  ValueGatherer& operator=(const ValueGatherer&) = default;
  ~ValueGatherer() = default;
};

}  // namespace detail

/// While it lives, the values that `Backward::use` named exist. Keep it within its closure.
class [[nodiscard]] ValueGuard {
 public:
  ValueGuard() = default;
  ValueGuard(const ValueGuard&) = delete;
  ValueGuard& operator=(const ValueGuard&) = delete;
  ValueGuard(ValueGuard&& other) noexcept
      : gatherer_{std::exchange(other.gatherer_, nullptr)}, use_{other.use_} {}
  ValueGuard& operator=(ValueGuard&& other) noexcept {
    const ValueGuard old = std::move(*this);
    gatherer_ = std::exchange(other.gatherer_, nullptr);
    use_ = other.use_;
    return *this;
  }
  ~ValueGuard() {
    if (gatherer_ != nullptr) gatherer_->release(use_);
  }

 private:
  friend class Backward;
  friend detail::ShardedStore;

  ValueGuard(detail::ValueGatherer& gatherer, detail::ValueGatherer::List list)
      : gatherer_{&gatherer}, use_{gatherer.gather(list)} {}

  detail::ValueGatherer* gatherer_ = nullptr;
  std::uint64_t use_ = 0;
};

/// A closure's link to its trainer, valid until the closure returns. It is not a template, so a
/// backward pass can live in a source file of its own.
class Backward : public detail::StagePass {
 public:
  /// Makes a pass that no trainer listens to, to run a backward pass alone, as in a gradient check.
  Backward() = default;

  // NOLINTBEGIN(cppcoreguidelines-missing-std-forward): arguments are named, never consumed.

  /// Says that this closure will neither read nor write these gradients again, so they may be
  /// reduced now. Each argument is a gradient, a `Parameter`, a sub-model or a range of those. Any
  /// thread may call it. A gradient may also come in slices, such as the layers of a stack.
  ///
  /// Throws for a gradient that is not the model's, or that was announced before. It is ignored
  /// for a tied tensor.
  template <class... Gradients>
  void ready(Gradients&&... gradients) {
    announce(/*are_used=*/true, gradients...);
  }

  /// Works as `ready` does, for gradients that this closure does not touch at all. If every closure
  /// of a step says this of a parameter, on every rank, then the parameter and its optimizer state
  /// stay as they are. A tied tensor must be named once for each of its visits.
  template <class... Gradients>
  void unused(Gradients&&... gradients) {
    announce(/*are_used=*/false, gradients...);
  }

  /// Under `Zero3`, gathers the values of these `Parameter`s and sub-models, which then exist while
  /// the guard lives. Ranks may use different ones. It costs nothing at the other stages.
  template <class... Parts>
  ValueGuard use(Parts&&... parts) {
    if (gatherer_ == nullptr) return {};
    const std::lock_guard lock{mutex_};
    return {*gatherer_, [&](auto action) { detail::for_each_shard_handle(action, parts...); }};
  }

  // NOLINTEND(cppcoreguidelines-missing-std-forward)

  /// Runs `work`, which computes gradients of weights, now or when the pipeline's schedule says.
  /// It must own what it reads, or refer only to what the backward function has captured. Later
  /// calls of `ready` and `unused` take effect after it.
  template <std::invocable Work>
  void later(Work work) {
    if (!puts_off_work()) return static_cast<void>(work());
    const std::lock_guard lock{mutex_};
    port().defer([kept = std::make_shared<Work>(std::move(work))] { (*kept)(); });
  }

  /// Returns whether `later` puts its work off. If not, that work needs no copies of its inputs.
  [[nodiscard]] bool puts_off_work() const { return has_port() && port().puts_off_work(); }

  /// Returns the power of two by which the closure must multiply its gradients.
  [[nodiscard]] float loss_scale() const {
    is_scale_read_.store(true, std::memory_order_relaxed);
    return loss_scale_;
  }

 private:
  friend detail::PipelinePass;
  friend detail::Reducer;

  Backward(detail::ReadyListener& reducer, detail::ValueGatherer* gatherer, float loss_scale,
           detail::StagePort* port = nullptr)
      : StagePass{port}, reducer_{&reducer}, gatherer_{gatherer}, loss_scale_{loss_scale} {}

  void announce(bool are_used, auto&... gradients) {
    [[maybe_unused]] const auto mark = [&](const detail::TensorRef& gradient) {
      if (reducer_ != nullptr) reducer_->mark_ready(gradient, are_used);
    };
    const std::lock_guard lock{mutex_};
    (detail::for_each_tensor_ref(gradients, mark), ...);
  }

  void announce_ref(const detail::TensorRef& gradient, bool is_used) {
    const std::lock_guard lock{mutex_};
    reducer_->mark_ready(gradient, is_used);
  }

  detail::ReadyListener* reducer_ = nullptr;
  detail::ValueGatherer* gatherer_ = nullptr;
  float loss_scale_ = 1;
  mutable std::atomic<bool> is_scale_read_ = false;
  std::mutex mutex_;
};

/// One micro-batch: it adds to the gradients, and returns its `Loss`.
template <class F>
concept Closure = std::is_invocable_r_v<Loss, F&, Backward&>;

}  // namespace ddp
