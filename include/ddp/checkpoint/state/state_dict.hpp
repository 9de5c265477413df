#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ddp/checkpoint/state/commits.hpp"
#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// All that one checkpoint or one file of weights holds, without its types.
struct StateDict {
  World* world = nullptr;
  /// The trainer's, for its collective calls.
  std::int32_t object = 0;
  MemorySpace device{};
  std::function<int(const void* address, bool is_on_gpu)> gpu_of;
  std::function<void(const Scope&)> emit;
  /// The names of the extras.
  std::vector<std::string> extras{};
  /// The trainer's, if there is one.
  Commits* commits = nullptr;
  std::function<std::int64_t()> steps{};
  /// Collective. Throws on every rank if the trainer's values differ between them.
  std::function<void()> require_equal_replicas = [] {};
  /// These mean what a `Walk`'s do.
  bool is_for_weights = false;
  std::vector<std::string> absent_extras{};
  KeeperLink enrolling{};

  void walk(Walk::Purpose purpose, FunctionRef<void(const Entry&)> sink) const {
    emit(Scope{
        Walk{purpose, is_for_weights, world, device, gpu_of, sink, absent_extras, enrolling}});
  }

  /// Collective. The state is changing meanwhile, so a failure ends the job.
  void rewrite(FunctionRef<void(const Entry&)> fill) const {
    supervisor_of(*world).guard([&] {
      if (commits != nullptr) commits->begin_rewrite();
      walk(Walk::Purpose::fill, fill);
      if (commits != nullptr) commits->end_rewrite();
    });
  }
};

}  // namespace ddp::detail
