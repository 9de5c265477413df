#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/store/segment_table.hpp"

namespace ddp::detail {

/// Lets a collective work on buckets whose tensors lie apart, without a copy of all of them.
///
/// The communication stream copies a chunk of each shard into one small buffer, runs the collective
/// on that, and copies the result back to the tensors.
class Staging {
 public:
  Staging() = default;

  /// Collective. `kind` is `reduce` or `all_gather`, and `address_of` gives a tensor's elements.
  Staging(const StepContext& context, Collective::Kind kind,
          FunctionRef<bool(const Bucket&)> is_staged,
          FunctionRef<std::byte*(const Slot&)> address_of)
      : shard_{context.layout->shard()},
        reduces_{kind == Collective::Kind::reduce},
        chunks_(context.buckets().size()) {
    // A rank that is alone has its result already.
    if (context.world->size() == 1 && !needs_whole_buckets(context)) return;
    std::size_t bytes = 0;
    std::int64_t padding = granule;
    for (const Bucket& bucket : context.buckets()) {
      if (!is_staged(bucket)) continue;
      const std::int64_t chunk = chunk_size(context, bucket);
      const Slot& last = bucket.slots.back();
      bytes = std::max(bytes, bucket.format.value.size_of(chunk));
      padding = std::max(padding, std::min(chunk, bucket.size - last.offset - last.size));
    }
    if (bytes == 0) return;
    const auto shards = static_cast<std::size_t>(shard_.shards);
    buffer_ = context.queue->communicator().allocate(bytes * shards);
    zeros_ = context.backend->space().allocate(data_type_of<double>().size_of(padding + granule));

    for (const Bucket& bucket : context.buckets()) {
      const std::int64_t most = chunk_size(context, bucket);
      for (std::int64_t start = 0; is_staged(bucket) && start < bucket.own_size; start += most)
        add_chunk(bucket, {start, std::min(most, bucket.own_size - start)}, address_of);
    }
    copies_.upload(context.backend->space());
    for (std::size_t part = 0; std::vector<StagedChunk> & chunks : chunks_) {
      for (StagedChunk& chunk : chunks) {
        chunk.before = copies_.part(part++);
        chunk.after = copies_.part(part++);
      }
    }
  }

  /// Returns none for a bucket that is not staged.
  [[nodiscard]] std::span<const StagedChunk> chunks_of(const Bucket& bucket) const {
    return chunks_[bucket.index];
  }

  [[nodiscard]] std::int64_t bytes() const { return std::ssize(buffer_.as<std::byte>()); }

 private:
  [[nodiscard]] bool needs_whole_buckets(const StepContext& context) const {
    return reduces_ && context.queue->communicator().needs_whole_buckets();
  }

  /// Returns how many elements of each shard a chunk holds. A CPU's chunk stays in the cache, and a
  /// GPU's is large enough that NCCL's latency does not matter.
  [[nodiscard]] std::int64_t chunk_size(const StepContext& context, const Bucket& bucket) const {
    if (needs_whole_buckets(context)) return bucket.own_size;
    const std::int64_t mebibytes = context.backend->space().gpu() == MemorySpace::host ? 4 : 32;
    const std::int64_t elements = mebibytes * 1024 * 1024 / bucket.format.value.bytes;
    return std::min(bucket.own_size,
                    round_up(divide_up<std::int64_t>(elements, shard_.shards), granule));
  }

  /// A reduction reads every shard and yields this rank's. A gather reads that and yields the rest.
  void add_chunk(const Bucket& bucket, BucketLayout::Range range,
                 FunctionRef<std::byte*(const Slot&)> address_of) {
    const Array whole{buffer_.as<std::byte>().data(), range.size * shard_.shards,
                      bucket.format.value};
    for (const bool is_before : {true, false}) {
      for (int shard = 0; shard < shard_.shards; ++shard) {
        const bool is_own = shard == shard_.index;
        if (is_before ? reduces_ || is_own : reduces_ == is_own) {
          add_copies(bucket, shard * bucket.own_size + range.start,
                     whole.part(shard * range.size, range.size), is_before, address_of);
        }
      }
      copies_.end_part();
    }
    chunks_[bucket.index].push_back({.data = whole.bytes()});
  }

  /// Lists the copies between `staged` and the bucket's elements from `first` on. The padding is
  /// staged as zeros, since a communicator may look at it.
  void add_copies(const Bucket& bucket, std::int64_t first, const Array& staged, bool is_before,
                  FunctionRef<std::byte*(const Slot&)> address_of) {
    const auto pad = [&](std::int64_t from, std::int64_t to) {
      if (is_before)
        copies_.add({staged.part(from, 0).data, zeros_.as<std::byte>().data(), to - from});
    };
    auto slot =
        std::partition_point(bucket.slots.begin(), bucket.slots.end(),
                             [&](const Slot& own) { return own.offset + own.size <= first; });
    std::int64_t done = 0;
    for (; slot != bucket.slots.end() && slot->offset < first + staged.size; ++slot) {
      const std::int64_t start = std::max<std::int64_t>(slot->offset - first, 0);
      const std::int64_t stop = std::min(slot->offset + slot->size - first, staged.size);
      std::byte* inside = staged.part(start, 0).data;
      std::byte* outside = address_of(*slot) + staged.type.size_of(first + start - slot->offset);
      pad(done, start);
      copies_.add({is_before ? inside : outside, is_before ? outside : inside, stop - start});
      done = stop;
    }
    pad(done, staged.size);
  }

  ShardIndex shard_;
  bool reduces_ = false;
  Memory buffer_;
  Memory zeros_;
  SegmentTable copies_;                           // It has two parts for each chunk.
  std::vector<std::vector<StagedChunk>> chunks_;  // By bucket.
};

}  // namespace ddp::detail
