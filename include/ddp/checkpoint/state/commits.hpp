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
  /// It may be as another trainer's extra, which makes no commits of its own.
  bool is_enrolled = false;

  void commit() const {
    if (keeper != nullptr) keeper->commit();
  }
  void begin_rewrite() const {
    if (keeper != nullptr) keeper->begin_rewrite();
  }
  void end_rewrite() const {
    if (keeper != nullptr) keeper->end_rewrite();
  }

  /// Or a regrouping would quietly start this trainer anew.
  void require_kept_if_elastic(const Supervisor& supervisor) const {
    if (supervisor.tenure() == nullptr || (is_enrolled && supervisor.tenure()->keepers_alive > 0))
      return;
    throw_error(
        "in a job with 'min_ranks', each trainer needs its state kept: before its first step, "
        "declare `ddp::LiveState live{trainer, sampler};`, or call resume() on a ddp::Checkpoints");
  }
};

}  // namespace ddp::detail
