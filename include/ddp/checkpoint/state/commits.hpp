#pragma once

#include <cstdint>
#include <memory>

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
  /// One of its trainers, known by its `Call::object`, is about to begin a step.
  virtual void before_step(std::int32_t trainer) = 0;

  /// Between these, something other than a step is writing it, and it is not whole.
  virtual void begin_rewrite() = 0;
  virtual void end_rewrite() = 0;
};

/// It expires with the keeper.
using KeeperLink = std::weak_ptr<Keeper* const>;

/// How a trainer reaches its keeper, if it has one.
struct Commits {
  Keeper* keeper = nullptr;
  /// That keeper, or else one that has the trainer as an extra, which makes no commits.
  KeeperLink enrolled{};

  void before_step(std::int32_t trainer) const {
    if (const auto link = enrolled.lock()) (*link)->before_step(trainer);
  }

  void commit() const {
    if (keeper != nullptr) keeper->commit();
  }
  void begin_rewrite() const {
    if (keeper != nullptr) keeper->begin_rewrite();
  }
  void end_rewrite() const {
    if (keeper != nullptr) keeper->end_rewrite();
  }

  /// Throws if the job is elastic and nothing keeps this trainer, since a regrouping would reset
  /// it.
  void require_kept_if_elastic(const Supervisor& supervisor) const {
    if (supervisor.elastic() == nullptr || !enrolled.expired()) return;
    throw_error(
        "in a job with 'min_ranks', each trainer needs its state kept: before its first step, "
        "declare `ddp::LiveState live{trainer, sampler};`, or call resume() on a ddp::Checkpoints");
  }
};

}  // namespace ddp::detail
