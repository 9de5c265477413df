#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ddp/detail/text.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/world/collective_error.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Reports a policy's failed checks on all ranks at once.
class PolicyChecker {
 public:
  PolicyChecker(World& world, std::string_view policy) : world_{&world}, policy_{policy} {}

  [[nodiscard]] World& world() const { return *world_; }

  /// Collective. Unless the condition holds on every rank, all throw, with `fault` in the message.
  void require(bool condition, const auto&... fault) const {
    agree_on_error(*world_, {.name = "check_policy"},
                   condition ? "" : concat(policy_, " does not conform: ", fault...));
  }

 private:
  World* world_;
  std::string policy_;
};

template <class T>
void upload(const std::vector<T>& from, std::span<T> to, const MemorySpace& space) {
  space.copy(std::as_bytes(std::span{from}), to.data(), MemorySpace{});
}

template <class T>
std::vector<T> download(std::span<T> from, const MemorySpace& space) {
  std::vector<T> copy(from.size());
  MemorySpace{}.copy(std::as_bytes(from), copy.data(), space);
  return copy;
}

}  // namespace ddp::detail
