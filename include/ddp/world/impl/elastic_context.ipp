#pragma once

#include <chrono>
#include <thread>

#include "ddp/error.hpp"
#include "ddp/world/elastic_context.hpp"

namespace ddp::detail {

DDP_DECL void MembershipLease::require() const {
  while (!is_revoked_ && Clock::now() > end_.load())
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  if (is_revoked_) throw_error("the job has gone on without this rank");
}

}  // namespace ddp::detail
