#pragma once

#include "ddp/error.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// Keeps a trainer's state for the next generation of an elastic job.
class Keeper {
 public:
  Keeper() = default;
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  virtual ~Keeper() = default;

  /// The state is whole, and is the one to go back to.
  virtual void commit() = 0;
  /// Between these, something other than a step is writing it, and it is not whole.
  virtual void begin_rewrite() = 0;
  virtual void end_rewrite() = 0;
};

/// How a trainer reaches its keeper, if it has one.
struct Commits {
  Keeper* keeper = nullptr;

  void commit() const {
    if (keeper != nullptr) keeper->commit();
  }
  void begin_rewrite() const {
    if (keeper != nullptr) keeper->begin_rewrite();
  }
  void end_rewrite() const {
    if (keeper != nullptr) keeper->end_rewrite();
  }
};

/// Without one, a regrouping would quietly start the training anew.
inline void require_keeper_if_elastic(const Supervisor& supervisor) {
  if (supervisor.tenure() == nullptr || supervisor.tenure()->keepers_alive > 0) return;
  throw_error(
      "a job with 'min_ranks' needs its state kept: before the first step, declare "
      "`ddp::LiveState live{trainer, sampler};`, or call resume() on a ddp::Checkpoints");
}

}  // namespace ddp::detail
