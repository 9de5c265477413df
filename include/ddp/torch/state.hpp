/// Lets a checkpoint hold libtorch's tensors and schedulers as extras.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <concepts>

#include "ddp/checkpoint/state_visitor.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/error.hpp"
#include "ddp/model/storage.hpp"
#include "ddp/torch/private_members.hpp"
#include "ddp/torch/tensors.hpp"

namespace ddp {

/// Saves a tensor on any device, or loads into it. It must have the saved shape and type.
template <std::same_as<at::Tensor> T>
void visit_state(const T& tensor, const StateVisitor& visit) {
  const detail::Scope& scope = detail::scope_of(visit);
  if (!tensor.defined())
    detail::throw_error("the tensor ", detail::Quoted{scope.name()},
                        " is undefined; give it its shape before a save or a load");
  detail::require_plain(scope.name(), tensor);
  const at::Tensor on_host = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous();
  detail::with_any_storage(scope.name(), detail::as_real(on_host), [&](const auto& storage) {
    const detail::Tensor plain =
        detail::make_tensor({.text = scope.name()}, storage, /*is_constant=*/false);
    scope.emit(scope.whole_entry({}, plain, detail::Distribution::assumed_equal));
  });
  if (visit.is_loading()) tensor.detach().copy_(on_host);
}

/// Saves or loads the count of a scheduler's steps. The optimizer's state has the rates.
template <std::derived_from<torch::optim::LRScheduler> Scheduler>
  requires(!detail::HasMemberState<Scheduler>)
void visit_state(Scheduler& scheduler, const StateVisitor& visit) {
  visit("step_count",
        static_cast<torch::optim::LRScheduler&>(scheduler).*member(detail::libtorch::StepCount{}));
}

/// Saves or loads the best metric and the counts of epochs.
inline void visit_state(torch::optim::ReduceLROnPlateauScheduler& scheduler,
                        const StateVisitor& visit) {
  visit("best", scheduler.*member(detail::libtorch::Best{}));
  visit("num_bad_epochs", scheduler.*member(detail::libtorch::BadEpochs{}));
  visit("cooldown_counter", scheduler.*member(detail::libtorch::Cooldown{}));
}

}  // namespace ddp
