#pragma once

#include <span>

#include "ddp/detail/function_ref.hpp"
#include "ddp/model/framework_hook.hpp"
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
  FrameworkHook::Seed seed{};

  /// Calls the closure, inside each of the model's hooks.
  // NOLINTNEXTLINE(misc-no-recursion)
  Loss call(Backward& backward, std::span<FrameworkHook* const> hooks, Backend& backend) const {
    if (hooks.empty()) return closure(backward);
    Loss loss;
    hooks.front()->run_closure(
        backward, seed, [&](auto stream, auto task) { backend.compute_on(stream, task); },
        [&] { loss = call(backward, hooks.subspan(1), backend); });
    return loss;
  }
};

}  // namespace ddp::detail
