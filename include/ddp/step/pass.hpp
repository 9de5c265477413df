#pragma once

#include <span>

#include "ddp/detail/function_ref.hpp"
#include "ddp/model/attendant.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/books/usage.hpp"
#include "ddp/step/loss.hpp"

namespace ddp::detail {

/// One closure, as a replica runs it.
// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): a closure has no default.
struct Pass {
  FunctionRef<Loss(Backward&)> closure;
  Usage* usage;
  /// Whether it is this rank's last in the step.
  bool is_last = true;
  float loss_scale = 1;
  /// The reduced gradient is to be the true sum times this.
  double gradient_scale = 1;
  Attendant::Seed seed{};

  /// Calls the closure, inside each of the model's attendants.
  // NOLINTNEXTLINE(misc-no-recursion)
  Loss call(Backward& backward, std::span<Attendant* const> attendants, Backend& backend) const {
    if (attendants.empty()) return closure(backward);
    Loss loss;
    attendants.front()->attend(
        backward, seed, [&](auto stream, auto task) { backend.compute_on(stream, task); },
        [&] { loss = call(backward, attendants.subspan(1), backend); });
    return loss;
  }
};

}  // namespace ddp::detail
