#pragma once

#include "ddp/error.hpp"
#include "ddp/model/shard_handle.hpp"

namespace ddp::detail {

DDP_DECL std::span<std::byte> ShardHandle::value(const MemorySpace& space) {
  if (value_ == nullptr) {
    if (!is_detached()) {
      throw_error("the value of '", name_,
                  "' is sharded by ddp::Zero3; it exists only under "
                  "pass.use(...) or inside trainer.with_values(...)");
    }
    const std::lock_guard lock{mutex_};
    if (value_ == nullptr) {
      own_value_ = space.allocate(bytes_);
      recover_(own_value_.as<std::byte>().data(), space, nullptr);
      set_value(own_value_.as<std::byte>().data());
    }
  }
  return {value_.load(), bytes_};
}

DDP_DECL std::span<std::byte> ShardHandle::grad(const MemorySpace& space) {
  if (!has_grad() && allocate_grad_) {
    (*allocate_grad_)(tensor_);
  } else if (!has_grad()) {
    const std::lock_guard lock{mutex_};
    if (!has_grad()) set_grad((own_grad_ = space.allocate(bytes_)).as<std::byte>().data());
  }
  return {grad_.load(), bytes_};
}

DDP_DECL void ShardHandle::transfer_value(std::byte* to, const MemorySpace& space,
                                          const MemorySpace& own, World& world) const {
  value_ != nullptr ? space.copy({value_.load(), bytes_}, to, own) : recover_(to, space, &world);
}

DDP_DECL void ShardHandle::detach() {
  allocate_grad_.reset();
  gatherer_ = nullptr;
  set_value(nullptr);
  set_grad(nullptr);
}

}  // namespace ddp::detail
