#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/norm_order.hpp"
#include "ddp/step/collective_queue.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/store/segment_table.hpp"

namespace ddp::detail {

/// The sum of squares of each tile of the reduced gradient, from which `norm_order.hpp` makes the
/// norm. A tile is squared on the communication stream as soon as its sums exist, so the norm needs
/// no pass of its own. The order of the tiles' terms is fixed, so the bits do not depend on when
/// that happens, or on which rank.
class TileSums final : public ReductionListener {
 public:
  /// Returns the elements of a tensor's reduced gradient that count on this rank.
  using Counted = FunctionRef<Array(const Slot&)>;

  /// The ranks of the data group divide the tiles if they all have the same sums, and `divided`
  /// says which share is this rank's.
  TileSums(const StepContext& context, ShardIndex divided) : context_{context}, share_{divided} {}

  /// Lays out the tiles. Without `are_sums_final`, something changes or moves the gradients after
  /// their reduction, so all tiles wait for `add_up`.
  void list(Counted counted, bool are_sums_final) {
    tables_ = {};
    ranges_.clear();
    for (const Bucket& bucket : context_.buckets()) {
      SegmentTable& table = tables_[bucket.kind];
      Range& range = ranges_.emplace_back(Range{table.size()});
      for (const Slot& slot : bucket.slots) {
        const Array own = counted(slot);
        table.add({.source = own.data, .size = own.size});
        range.has_gaps = range.has_gaps || own.size != context_.layout->owned_of(slot).size;
      }
      range.stop = table.size();
    }
    std::int64_t tiles = 0;
    for (std::size_t kind = 0; kind < tables_.size(); ++kind) {
      tables_[kind].upload(context_.backend->space());
      first_tiles_[kind] = std::exchange(tiles, tiles + round_up(count_tiles(kind), granule));
    }
    sums_ = context_.backend->space().allocate(data_type_of<double>().size_of(tiles));
    buckets_of_tiles_.assign(static_cast<std::size_t>(tiles), 0);
    for (const Bucket& bucket : context_.buckets()) {
      const auto [first, stop] = tiles_touching(bucket);
      for (std::int64_t tile = first; tile < stop; ++tile)
        ++buckets_of_tiles_[index_of(bucket, tile)];
    }
    are_sums_final_ = are_sums_final;
    begin_step();
  }

  [[nodiscard]] const PerKind<SegmentTable>& tables() const { return tables_; }

  /// Stores the sum of all squares, once the step's reductions have ended. It is collective if the
  /// ranks divide the tiles.
  void add_up(double* total) {
    const std::size_t kinds = context_.layout->formats().size();
    // Late gradients are reduced in a second round, and then added to the sums of the first.
    if (!are_sums_final_ || reductions_ != ranges_.size()) {
      clear_if_divided();
      for (std::size_t kind = 0; kind < kinds; ++kind)
        square(kind, share_of({0, count_tiles(kind)}, {0, tables_[kind].size()}),
               StreamKind::compute);
    }
    // Each tile is zero on all ranks but one, so this sum is exact.
    if (share_.shards > 1) context_.queue->run({Collective::Kind::sum_norm, sums_.as<std::byte>()});
    for (std::size_t kind = 0; kind < kinds; ++kind) {
      if (kind > 0 && count_tiles(kind) == 0) continue;
      context_.backend->add_tiles({sums_of(kind), static_cast<std::size_t>(count_tiles(kind))},
                                  total, kind > 0 ? Store::add : Store::assign);
    }
    clear_if_divided();
    begin_step();
  }

 private:
  /// The offsets that a bucket has in its table. It has gaps if some of its tensors do not count.
  struct Range {
    std::int64_t start = 0;
    std::int64_t stop = 0;
    bool has_gaps = false;
  };

  struct Tiles {
    std::int64_t first = 0;
    std::int64_t stop = 0;
  };

  /// A tile that lies in several buckets belongs to the one that is reduced last.
  bool begin_bucket(std::size_t index) override {
    bucket_ = &context_.buckets()[index];
    due_ = {};
    if (!are_sums_final_ || ++reductions_ > ranges_.size()) return false;
    const auto [first, stop] = tiles_touching(*bucket_);
    if (first == stop) return false;
    const bool has_first = --unreduced_[index_of(*bucket_, first)] == 0;
    const bool has_last =
        stop - 1 == first ? has_first : --unreduced_[index_of(*bucket_, stop - 1)] == 0;
    due_ = share_of({has_first ? first : first + 1, has_last ? stop : stop - 1}, ranges_[index]);
    // Progress covers only this rank's shard. A rank that squares all tiles does so in
    // `end_bucket`.
    return !ranges_[index].has_gaps && (context_.stage.shards_state || share_.shards > 1);
  }

  void note_progress(std::size_t bytes) override {
    const auto elements = static_cast<std::int64_t>(bytes) / bucket_->format.wire.bytes;
    square_up_to((ranges_[bucket_->index].start + elements - bucket_->own_start) / norm_tile);
  }

  void end_bucket() override { square_up_to(due_.stop); }

  void square_up_to(std::int64_t tile) {
    const std::int64_t stop = std::min(tile, due_.stop);
    if (stop > due_.first)
      square(bucket_->kind, {std::exchange(due_.first, stop), stop}, StreamKind::communication);
  }

  void square(std::size_t kind, Tiles tiles, StreamKind on) const {
    if (tiles.first >= tiles.stop) return;
    Segments segments = tables_[kind].all();
    segments.start = tiles.first * norm_tile;
    segments.stop = std::min(segments.stop, tiles.stop * norm_tile);
    context_.backend->square_tiles(segments, context_.layout->formats()[kind].wire, sums_of(kind),
                                   on);
  }

  /// Returns those of `tiles` that start in this rank's shard of `range`, as `shard_of` cuts it.
  [[nodiscard]] Tiles share_of(Tiles tiles, const Range& range) const {
    const auto first_of = [&](int rank) {
      return divide_up(range.start + shard_start(range.stop - range.start, rank, share_.shards),
                       norm_tile);
    };
    if (share_.index > 0) tiles.first = std::max(tiles.first, first_of(share_.index));
    if (share_.index + 1 < share_.shards)
      tiles.stop = std::min(tiles.stop, first_of(share_.index + 1));
    return tiles;
  }

  [[nodiscard]] Tiles tiles_touching(const Bucket& bucket) const {
    const Range& range = ranges_[bucket.index];
    if (range.start == range.stop) return {};
    return {range.start / norm_tile, divide_up(range.stop, norm_tile)};
  }

  [[nodiscard]] std::int64_t count_tiles(std::size_t kind) const {
    return divide_up(tables_[kind].size(), norm_tile);
  }
  [[nodiscard]] std::size_t index_of(const Bucket& bucket, std::int64_t tile) const {
    return static_cast<std::size_t>(first_tiles_[bucket.kind] + tile);
  }
  [[nodiscard]] double* sums_of(std::size_t kind) const {
    return sums_.as<double>().data() + first_tiles_[kind];
  }

  /// Only ranks on CPUs divide the tiles.
  void clear_if_divided() const {
    if (share_.shards > 1) std::fill(sums_.as<double>().begin(), sums_.as<double>().end(), 0);
  }

  void begin_step() {
    unreduced_ = buckets_of_tiles_;
    reductions_ = 0;
  }

  StepContext context_;
  ShardIndex share_;
  PerKind<SegmentTable> tables_;
  PerKind<std::int64_t> first_tiles_{};
  std::vector<Range> ranges_;  // By bucket.
  Memory sums_;
  std::vector<std::int32_t> buckets_of_tiles_;  // How many buckets each tile lies in.
  bool are_sums_final_ = false;

  // The communication stream changes these during a step.
  std::vector<std::int32_t> unreduced_;  // Those of `buckets_of_tiles_` that are still to come.
  std::size_t reductions_ = 0;
  const Bucket* bucket_ = nullptr;
  Tiles due_;  // The tiles of `bucket_` that this rank has yet to square.
};

}  // namespace ddp::detail
