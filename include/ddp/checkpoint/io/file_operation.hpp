#pragma once

#include <exception>
#include <string>
#include <string_view>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Starts the errors of a collective operation on files with "cannot <action> '<path>': ". The
/// ranks agree on them through `world/collective_error.hpp`, so the world stays usable.
class FileOperation {
 public:
  FileOperation(const StateDict& state, CallName name, std::string_view action,
                std::string_view path)
      : world_{state.world},
        call_{.name = name, .object = state.object},
        context_{concat("cannot ", action, " ", Quoted{path}, ": ")} {}

  [[nodiscard]] World& world() const { return *world_; }

  /// Runs a stage on any thread. Returns its error message, which is empty if it succeeded.
  [[nodiscard]] std::string attempt(FunctionRef<void()> stage) const {
    const std::string where = world_->rank() > 0 ? concat(" (on rank ", world_->rank(), ")") : "";
    try {
      stage();
      return {};
    } catch (const std::exception& error) {
      return concat(context_, error.what(), where);
    } catch (...) {
      return concat(context_, "something was thrown that is not a std::exception", where);
    }
  }

  /// Collective. Runs a stage. If it fails on any rank, every rank throws a `CommonError`.
  void run_on_all_ranks(FunctionRef<void()> stage) const { agree_on_error(attempt(stage)); }
  void agree_on_error(std::string_view failure) const {
    detail::agree_on_error(*world_, call_, failure);
  }

  /// Collective. Throws on every rank unless all give the same description.
  void require_same_text(const std::string& description) const {
    try {
      detail::require_same_text(*world_, call_, description);
    } catch (const CommonError& error) {
      throw CommonError{context_ + error.what()};
    }
  }

 private:
  World* world_;
  Call call_;
  std::string context_;
};

}  // namespace ddp::detail
