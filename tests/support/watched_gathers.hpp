#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <utility>

#include "ddp/policy/communicator/host.hpp"

namespace test {

/// Calls `before` on the communication thread, ahead of each gather.
class WatchedGathers : public ddp::TcpRing {
 public:
  WatchedGathers(ddp::World& world, std::function<void()> before)
      : TcpRing{world}, before_{std::move(before)} {}

  void all_gather(std::span<std::byte> data) {
    before_();
    TcpRing::all_gather(data);
  }

 private:
  std::function<void()> before_;
};

}  // namespace test
