#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/device/cpu/move.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/collective_queue.hpp"
#include "ddp/step/store/segment_table.hpp"
#include "ddp/world/call.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Saves a model's buffers before a step, and broadcasts them after it. They are copied into one
/// array, so that any number of them costs one broadcast. A step spends nothing on constants.
class Buffers {
 public:
  /// `is_read` allows `read` and `rewrite`.
  Buffers(World& world, CollectiveQueue& queue, const ParameterTable& table, bool is_read)
      : world_{&world},
        queue_{&queue},
        backend_{&queue.backend()},
        table_{&table},
        is_read_{is_read},
        are_any_{std::any_of(table.tensors().begin(), table.tensors().end(), takes_part)} {}

  static bool takes_part(const TensorInfo& tensor) {
    return !tensor.is_trained && !tensor.is_constant && tensor.bytes() > 0;
  }

  [[nodiscard]] bool are_any() const { return are_any_; }

  /// Copies the buffers for `restore`. Requires that `ParameterTable::require_unmoved` has passed.
  void save() {
    locate();
    for (const Side& side : sides_) copy(side, side.saved.to_array);
  }

  /// Collective, after the last closure. Gives all ranks rank 0's buffers.
  void broadcast() {
    if (!are_any_ || world_->size() == 1) return;
    locate();
    for (const Side& side : sides_) {
      const std::span<std::byte> sent = side.sent.memory.as<std::byte>();
      if (sent.empty()) continue;
      if (world_->rank() == 0) copy(side, side.sent.to_array);
      if (side.is_on_device) {
        queue_->run({Collective::Kind::broadcast, sent});
      } else {
        copy_bytes(world_->broadcast(sent), sent.data());
      }
      if (world_->rank() != 0) copy(side, side.sent.from_array);
    }
  }

  /// Collective, between steps. Gives all ranks rank 0's buffers and constants, one at a time.
  void broadcast_with_constants() const {
    table_->for_each_buffer([&](const TensorInfo& known, const Tensor& now) {
      require_same_size(known, now);
      if (now.value.empty()) return;
      if (backend_->gpu_of(now.value.data(), now.is_on_gpu) == backend_->space().gpu()) {
        queue_->start({Collective::Kind::broadcast, now.value});
      } else {
        copy_bytes(world_->broadcast(now.value), now.value.data());
      }
    });
    queue_->await_all();
  }

  /// Puts back what `save` has copied.
  void restore() {
    if (!are_any_) return;
    locate();
    for (const Side& side : sides_) copy(side, side.saved.from_array);
    queue_->await_decision();
  }

  /// Calls `use` with a copy on the host of each buffer, in order. It waits for the device.
  void read(FunctionRef<void(std::span<std::byte>)> use) {
    if (!are_any_) return;
    locate();
    for (const Side& side : sides_) copy(side, side.sent.to_array);
    queue_->await_decision();
    for (Side& side : sides_) {
      const std::span<std::byte> all = side.sent.memory.as<std::byte>();
      if (side.on_host.as<std::byte>().size() != all.size())
        side.on_host = allocate_on_host(all.size());
      MemorySpace{}.copy(all, side.on_host.as<std::byte>().data(), space_of(side));
    }
    std::array<std::byte*, 2> next{sides_[0].on_host.as<std::byte>().data(),
                                   sides_[1].on_host.as<std::byte>().data()};
    for (const Place& place : places_) {
      std::byte*& start = next.at(is_on_device(place) ? 0 : 1);
      use({std::exchange(start, start + round_up(place.bytes, granule)),
           static_cast<std::size_t>(place.bytes)});
    }
  }

  /// Does the same, and then writes the copies back.
  void rewrite(FunctionRef<void(std::span<std::byte>)> use) {
    read(use);
    for (const Side& side : sides_) {
      space_of(side).copy(side.on_host.as<std::byte>(), side.sent.memory.as<std::byte>().data(),
                          {});
      copy(side, side.sent.from_array);
    }
  }

 private:
  struct Place {
    std::byte* data = nullptr;
    std::int64_t bytes = 0;
    bool is_on_gpu = false;

    friend bool operator==(const Place&, const Place&) = default;
  };

  struct Copy {
    Memory memory;
    SegmentTable to_array;
    SegmentTable from_array;
  };

  /// The buffers on the trainer's device, or those on the host of a trainer that is on a GPU.
  struct Side {
    bool is_on_device = true;
    Copy saved{};
    Copy sent{};
    Memory on_host{};  // It is a copy of `sent`, for `read`.
  };

  static void require_same_size(const TensorInfo& known, const Tensor& now) {
    if (now.value.size() != known.value.size())
      throw_error("the buffer '", known.name, "' has changed its size since the trainer was built");
  }

  [[nodiscard]] bool is_on_device(const Place& place) const {
    return backend_->gpu_of(place.data, place.is_on_gpu) == backend_->space().gpu();
  }

  [[nodiscard]] MemorySpace space_of(const Side& side) const {
    return side.is_on_device ? backend_->space() : MemorySpace{};
  }

  /// Lists the copies anew if a buffer has moved, which a buffer may do.
  void locate() {
    now_.clear();
    table_->for_each_buffer([&](const TensorInfo& known, const Tensor& now) {
      if (!takes_part(known)) return;
      require_same_size(known, now);
      now_.push_back({now.value.data(), std::ssize(now.value), now.is_on_gpu});
    });
    if (now_ == places_) return;
    places_ = now_;
    for (Side& side : sides_) {
      std::vector<Place> own = places_;
      std::erase_if(own,
                    [&](const Place& place) { return is_on_device(place) != side.is_on_device; });
      list(side.saved, own, space_of(side));
      if (world_->size() > 1 || is_read_) list(side.sent, own, space_of(side));
    }
  }

  static void list(Copy& copy, std::span<const Place> places, const MemorySpace& space) {
    std::int64_t bytes = 0;
    for (const Place& place : places) bytes += round_up(place.bytes, granule);
    if (std::ssize(copy.memory.as<std::byte>()) != bytes)
      copy.memory = space.allocate(static_cast<std::size_t>(bytes));
    copy.to_array = copy.from_array = {};
    for (const Place& place : places) {
      std::byte* start = copy.memory.as<std::byte>().data() + copy.to_array.size();
      copy.to_array.add({start, place.data, place.bytes});
      copy.from_array.add({place.data, start, place.bytes});
    }
    copy.to_array.upload(space);
    copy.from_array.upload(space);
  }

  void copy(const Side& side, const SegmentTable& table) const {
    side.is_on_device ? backend_->copy(table.all())
                      : move_sources<std::uint8_t, std::uint8_t>(table.all());
  }

  World* world_;
  CollectiveQueue* queue_;
  Backend* backend_;
  const ParameterTable* table_;
  bool is_read_;
  bool are_any_;
  std::array<Side, 2> sides_{Side{true}, Side{false}};
  std::vector<Place> places_;
  std::vector<Place> now_;
};

}  // namespace ddp::detail
