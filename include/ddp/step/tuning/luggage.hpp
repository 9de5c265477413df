#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/regions.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/state/updater.hpp"

namespace ddp::detail {

/// One array of every tensor, such as a moment of Adam's, on its way to another placement. It holds
/// the elements that this rank will own there, on the host.
class Luggage {
 public:
  /// Collective if `is_sharded`: then each bucket is made whole in turn.
  Luggage(const Site& from, const Placement& to, bool is_sharded, TypeOf type_of, PieceOf piece_of)
      : by_tensor_(from.layout->tensors().size()) {
    const MemorySpace space = from.backend->space();
    for (const Bucket& bucket : from.buckets()) {
      const DataType type = type_of(bucket.format);
      if (type.size_of(bucket.size) == 0) continue;

      const Memory room = space.allocate(is_sharded ? type.size_of(bucket.size) : 0);
      const Array whole{room.as<std::byte>().data(), bucket.size, type};
      if (is_sharded) gather(from, bucket, piece_of, whole);

      for (const Slot& slot : bucket.slots) {
        const Array tensor =
            is_sharded ? whole.part(slot) : Array{piece_of(slot).data, slot.size, type};
        const Placement::Owned owned = to.owned_of(to.slot_of(slot.tensor));
        const std::span<const std::byte> kept = tensor.part(owned.start, owned.size).bytes();
        by_tensor_[slot.tensor] = allocate_on_host(kept.size());
        MemorySpace{}.copy(kept, by_tensor_[slot.tensor].as<std::byte>().data(), space);
      }
    }
  }

  /// `site` has the placement that this was made for.
  void unpack(const Site& site, PieceOf piece_of) {
    for (const Bucket& bucket : site.buckets()) {
      for (const Slot& slot : bucket.slots) {
        const Memory kept = std::move(by_tensor_[slot.tensor]);
        if (!kept.as<std::byte>().empty())
          site.backend->space().copy(kept.as<std::byte>(), piece_of(slot).data, {});
      }
    }
  }

 private:
  static void gather(const Site& site, const Bucket& bucket, PieceOf piece_of, const Array& whole) {
    for (const Slot& slot : bucket.slots) {
      const TensorSlice own = piece_of(slot);
      own.space.copy(Array{own.data, own.size, whole.type}.bytes(),
                     whole.part(slot.offset + own.start, own.size).data, own.space);
    }
    site.backend->run({Exchange::Kind::all_gather, whole.bytes()});
    site.backend->finish();
  }

  std::vector<Memory> by_tensor_;
};

}  // namespace ddp::detail
