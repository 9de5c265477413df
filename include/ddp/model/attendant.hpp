#pragma once

#include "ddp/detail/function_ref.hpp"
#include "ddp/device/context.hpp"

namespace ddp {

class Backward;

namespace detail {

/// The adapter of a framework whose own tensors stand for parameters, and whose autograd makes
/// their gradients. A trainer finds it through the tensors that it visits.
class Attendant {
 public:
  /// Runs a function whose work on a stream is ordered as if it were on the trainer's.
  using OnStream = FunctionRef<void(CUstream_st*, FunctionRef<void()>)>;

  /// A trainer has replaced the `ParameterMemory` of its tensors.
  virtual void follow_memory() = 0;

  /// Puts the work that the framework has enqueued so far before the trainer's.
  virtual void catch_up(OnStream on_stream) = 0;

  /// Runs `closure`, and reports the gradients that it makes to `pass`.
  virtual void attend(Backward& pass, OnStream on_stream, FunctionRef<void()> closure) = 0;

 protected:
  Attendant() = default;
  Attendant(const Attendant&) = default;
  Attendant& operator=(const Attendant&) = default;
  ~Attendant() = default;
};

}  // namespace detail
}  // namespace ddp
