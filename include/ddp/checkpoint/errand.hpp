#pragma once

#include <exception>
#include <string>
#include <string_view>

#include "ddp/checkpoint/state/state_dict.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// One collective call on a file or a directory, in stages that each rank works through by itself.
class Errand {
 public:
  /// `action` and `path` start the messages: "cannot <action> '<path>': ".
  Errand(const StateDict& state, CallName name, std::string_view action, std::string_view path)
      : world_{state.world},
        call_{.name = name, .object = state.object},
        context_{concat("cannot ", action, " ", Quoted{path}, ": ")} {}

  [[nodiscard]] World& world() const { return *world_; }

  /// Runs a stage, and returns what went wrong in it, if anything. Any thread may call it.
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

  /// Collective. Every rank throws a `CommonError` if one has a complaint. The world stays usable.
  void settle(std::string_view complaint) const { agree_on_error(*world_, call_, complaint); }

  /// Collective.
  void together(FunctionRef<void()> stage) const { settle(attempt(stage)); }

  /// Collective. The ranks must have described their states alike.
  void require_same(const std::string& description) const {
    try {
      require_same_text(*world_, call_, description);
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
