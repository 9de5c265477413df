#pragma once

#include <cstdint>
#include <memory>

#include "ddp/detail/function_ref.hpp"
#include "ddp/device/context.hpp"

namespace ddp {

class Backward;

namespace detail {

/// The adapter of a framework whose own tensors stand for parameters, and whose autograd makes
/// their gradients. A trainer finds it through the tensors that it visits.
class FrameworkHook {
 public:
  /// Runs a function whose work on a stream is ordered as if it were on the trainer's.
  using OnStream = FunctionRef<void(CUstream_st*, FunctionRef<void()>)>;

  /// What a closure's random numbers should follow from, beside the program's own seed.
  struct Seed {
    std::uint64_t key = 0;
    /// If set, a program that seeds the framework itself has taken care of that.
    bool is_reproducible = false;
  };

  /// A trainer has replaced the `ParameterMemory` of its tensors. `trainer` expires with it.
  virtual void follow_memory(std::weak_ptr<const void> trainer) = 0;

  /// Puts the work that the framework has enqueued so far before the trainer's.
  virtual void catch_up(OnStream on_stream) = 0;

  /// Whether the program has switched off the gradients of all its parameters for now.
  [[nodiscard]] virtual bool is_frozen() = 0;

  /// Runs `closure`, and reports the gradients that it makes to `pass`.
  virtual void attend(Backward& pass, Seed seed, OnStream on_stream,
                      FunctionRef<void()> closure) = 0;

 protected:
  FrameworkHook() = default;
  FrameworkHook(const FrameworkHook&) = default;
  FrameworkHook& operator=(const FrameworkHook&) = default;
  ~FrameworkHook() = default;
};

}  // namespace detail
}  // namespace ddp
