/// The few private members of libtorch that the adapter needs. A libtorch that renames one fails to
/// compile here.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/StorageImpl.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

namespace ddp::detail::libtorch {

using Plateau = torch::optim::ReduceLROnPlateauScheduler;

/// Defines the function `member(Tag)`. An explicit instantiation may name a private member.
template <class Tag, class Pointer, Pointer Member>
struct Expose {
  friend Pointer member(Tag /*tag*/) { return Member; }
};

/// libtorch 2.7 can make a storage refuse every access, but has no call that undoes that.
struct RefusesAccess {
  using Pointer = bool c10::StorageImpl::*;
  friend Pointer member(RefusesAccess tag);
};

/// Without `NDEBUG`, this member's accessor asserts a flag that a release of libtorch never sets.
struct Inputs {
  using Pointer = c10::ArrayRef<const c10::IValue> at::RecordFunction::*;
  friend Pointer member(Inputs tag);
};

// libtorch's schedulers cannot be saved, and these members are their state.

struct StepCount {
  using Pointer = unsigned torch::optim::LRScheduler::*;
  friend Pointer member(StepCount tag);
};

struct Best {
  using Pointer = float Plateau::*;
  friend Pointer member(Best tag);
};

struct BadEpochs {
  using Pointer = int Plateau::*;
  friend Pointer member(BadEpochs tag);
};

struct Cooldown {
  using Pointer = int Plateau::*;
  friend Pointer member(Cooldown tag);
};

template struct Expose<RefusesAccess, RefusesAccess::Pointer,
                       &c10::StorageImpl::throw_on_immutable_data_ptr_>;
template struct Expose<Inputs, Inputs::Pointer, &at::RecordFunction::inputs_>;
template struct Expose<StepCount, StepCount::Pointer, &torch::optim::LRScheduler::step_count_>;
template struct Expose<Best, Best::Pointer, &Plateau::best>;
template struct Expose<BadEpochs, BadEpochs::Pointer, &Plateau::num_bad_epochs>;
template struct Expose<Cooldown, Cooldown::Pointer, &Plateau::cooldown_counter>;

}  // namespace ddp::detail::libtorch
