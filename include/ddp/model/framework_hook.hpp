#pragma once

#include <cstdint>
#include <memory>

#include "ddp/detail/annotations.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/context.hpp"

namespace ddp {

class Backward;
class World;

namespace detail {

/// The interface to a framework whose own tensors are the parameters, and whose autograd computes
/// their gradients. A trainer finds it through the tensors that it visits.
class FrameworkHook {
 public:
  /// Runs a function, and orders its work on the given stream as if it were on the trainer's.
  using OnStream = FunctionRef<void(CUstream_st*, FunctionRef<void()>)>;

  /// A closure's random numbers are derived from this and from the program's own seed.
  struct Seed {
    std::uint64_t key = 0;
    /// If this is set, the generators are left alone once the program seeds the framework itself.
    bool is_reproducible = false;
    /// If this is set, its ranks must all draw the same numbers, whatever their own seeds are.
    World* tensor_group = nullptr;
  };

  /// Points the tensors at the `ParameterMemory` that a trainer has just replaced. `trainer`
  /// expires when that trainer is destroyed.
  virtual void rebind(std::weak_ptr<const void> trainer) = 0;

  /// Runs `task`, and orders all that the framework has enqueued by its end with the trainer's
  /// work.
  virtual void run_on_stream(OnStream on_stream, FunctionRef<void()> task) = 0;

  /// Learns that the trainer has written the values.
  virtual void note_values_written() {}

  /// Returns whether the program has switched off the gradients of all parameters for now.
  [[nodiscard]] virtual bool is_frozen() = 0;

  /// Runs `closure`, and reports the gradients that it makes to `pass`.
  virtual void run_closure(Backward& pass, Seed seed, OnStream on_stream,
                           FunctionRef<void()> closure) = 0;

  /// Runs `task`, which no backward pass follows.
  virtual void run_evaluation(FunctionRef<void()> task) { task(); }

  /// Within a closure, begins a forward pass of a pipeline, whose random numbers follow from `key`.
  virtual void begin_forward(std::uint64_t /*key*/) {}

  /// Returns whether the last closure has made gradients for tensors that it had announced already,
  /// as a second backward pass does. The next `run_closure` reports them.
  [[nodiscard]] virtual bool has_late_gradients() const { return false; }

  /// Makes it an error to read the framework's own gradients, between `reduce` and `step`.
  virtual void refuse_gradient_use(bool /*refuses*/) {}

 protected:
  FrameworkHook() = default;
  FrameworkHook(const FrameworkHook&) = default;
  FrameworkHook& operator=(const FrameworkHook&) = default;
  ~FrameworkHook() = default;
};

/// Returns the address of a function in any library that is loaded, or null.
DDP_DECL void* find_symbol(const char* name);

}  // namespace detail
}  // namespace ddp

#if !defined(DDP_SEPARATE_COMPILATION)
#include "ddp/model/impl/framework_hook.ipp"
#endif
