#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/backend/segment_table.hpp"
#include "ddp/step/books/step_plan.hpp"
#include "ddp/step/setup/formats.hpp"
#include "ddp/step/setup/placement.hpp"
#include "ddp/step/state/fixed_point_sum.hpp"
#include "ddp/step/state/regions.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/step_report.hpp"

namespace ddp::detail {

/// How many numbers a rule keeps for an element, and takes for a group.
struct RuleSize {
  std::size_t states = 0;
  std::size_t coefficients = 0;
  /// Whether it is a `TensorOptimizer`'s.
  bool sees_whole_tensors = false;
};

/// The elements of a tensor's array that this rank owns.
using PieceOf = FunctionRef<TensorSlice(const Slot&)>;
/// The array's type in a bucket. It has no bytes where there is no such array.
using TypeOf = FunctionRef<DataType(const Format&)>;

/// The elements that this rank owns, with their optimizer state and master weights.
class Updater {
 public:
  /// The address of a tensor's element.
  using ValueAt = FunctionRef<void*(const Slot&, std::int64_t index)>;
  /// This rank's part of a bucket's reduced gradients.
  using Reduced = FunctionRef<Array(const Bucket&)>;

  Updater(const Site& site, RuleSize rule, ValueAt value_at, Reduced reduced)
      : backend_{site.backend},
        fixed_point_{site.fixed_point},
        rule_{rule},
        holdings_(site.layout->tensors().size()),
        sum_of_squares_{backend_->space().allocate(sizeof(double))} {
    std::int64_t largest = 0;
    for (const Bucket& bucket : site.buckets()) largest = std::max(largest, bucket.size);
    for (const Format& format : site.placement->formats()) {
      Kind& kind = kinds_.emplace_back(Kind{format});
      const std::vector<Segment> pieces = list_updating(site, kind, value_at, reduced);
      kind.updating.upload(backend_->space());
      kind.state = backend_->space().allocate(format.wide.size_of(kind.pitch()) *
                                              (rule_.states + (format.has_master() ? 1 : 0)));
      if (format.has_master()) list_widening(kind, pieces);
      largest = std::max(largest, kind.updating.size());
    }
    // Each tensor may come to be a group of its own.
    backend_->prepare({largest, holdings_.size() * rule.coefficients, holdings_.size()});
  }

  /// Each master weight whose value the program has written becomes that value. The fused update
  /// does this by itself.
  void adopt_values() {
    for (const Kind& kind : kinds_) {
      if (kind.format.has_master())
        backend_->move(kind.widening.all(), kind.format.wide, kind.format.value, Store::reconcile);
    }
  }

  /// The first pass over memory, for the norm. Collective if each rank has only a part.
  void measure(bool is_part) {
    if (fixed_point_ != nullptr) return measure_exactly(is_part);
    Store how = Store::assign;
    for (const Kind& kind : kinds_) {
      if (how == Store::add && kind.updating.size() == 0) continue;
      backend_->measure(kind.updating.all(), kind.format.wire, sum_of_squares_.as<double>().data(),
                        std::exchange(how, Store::add));
    }
    if (is_part) backend_->run({Exchange::Kind::sum, sum_of_squares_.as<std::byte>()});
  }

  /// The reduced gradient is `scale` times the true sum.
  void decide(const StepPlan& plan, const CoefficientTable& coefficients, double scale) {
    backend_->decide(sum_of_squares_.as<double>().data(), plan.total().count * scale,
                     plan.max_norm(), coefficients);
  }

  /// The second pass.
  void update() {
    for (const Kind& kind : kinds_) {
      backend_->update({kind.updating.all(), kind.state.as<std::byte>().data(), kind.pitch()},
                       kind.format.value);
    }
  }

  /// This rank's piece of one of a tensor's arrays: the rule's states, and then the master weights.
  [[nodiscard]] TensorSlice piece_of(std::size_t tensor, std::size_t array) const {
    const Holding& held = holdings_[tensor];
    if (held.size == 0) return {};
    const Kind& kind = kinds_[held.kind];
    const std::int64_t first = kind.pitch() * static_cast<std::int64_t>(array) + held.offset;
    return {kind.state.as<std::byte>().data() + kind.format.wide.size_of(first), held.start,
            held.size, backend_->space()};
  }

  [[nodiscard]] TensorSlice masters_of(std::size_t tensor) const {
    return piece_of(tensor, rule_.states);
  }

  /// This rank's piece of a tensor's values.
  [[nodiscard]] TensorSlice values_of(const Slot& slot, ValueAt value_at) const {
    const Holding& held = holdings_[slot.tensor];
    if (held.size == 0) return {};
    return {static_cast<std::byte*>(value_at(slot, held.start)), held.start, held.size,
            backend_->space()};
  }

  [[nodiscard]] RuleSize rule() const { return rule_; }

  /// For one that is about to be replaced.
  void free() {
    for (Kind& kind : kinds_) kind.state = {};
  }

  void add_to(MemoryReport& report) const {
    for (const Kind& kind : kinds_) {
      const auto array = static_cast<std::int64_t>(kind.format.wide.size_of(kind.updating.size()));
      report.optimizer_state += array * static_cast<std::int64_t>(rule_.states);
      report.master_weights += kind.format.has_master() ? array : 0;
    }
  }

 private:
  struct Kind {
    Format format;
    /// From the reduced gradients to the values.
    SegmentTable updating{};
    /// From the values to the master weights.
    SegmentTable widening{};
    Memory state{};

    /// The gap keeps the arrays of a model of round size from competing for the same cache sets.
    [[nodiscard]] std::int64_t pitch() const { return updating.size() + 17 * granule; }
  };

  /// The elements of a tensor that this rank owns, and where they are in their kind's arrays.
  struct Holding {
    std::size_t kind = 0;
    std::int64_t start = 0;
    std::int64_t size = 0;
    std::int64_t offset = 0;
  };

  void measure_exactly(bool is_part) {
    for (const Kind& kind : kinds_) fixed_point_->measure(kind.updating.all());
    if (is_part) fixed_point_->share_squares();
    fixed_point_->close(sum_of_squares_.as<double>().data());
  }

  /// A rank's part starts at a granule, so the pieces of tensors in it do too.
  std::vector<Segment> list_updating(const Site& site, Kind& kind, ValueAt value_at,
                                     Reduced reduced) {
    std::vector<Segment> pieces;
    for (const Bucket& bucket : site.buckets()) {
      if (bucket.format.value != kind.format.value) continue;
      for (const Slot& slot : bucket.slots) {
        const auto [start, size] = site.placement->owned_of(slot);
        if (size == 0) continue;
        holdings_[slot.tensor] = {bucket.kind, start, size, kind.updating.size()};
        pieces.push_back({value_at(slot, start),
                          reduced(bucket).part(slot.offset + start - bucket.own_start, size).data,
                          size, static_cast<std::int64_t>(slot.tensor)});
        kind.updating.add(pieces.back());
      }
    }
    return pieces;
  }

  void list_widening(Kind& kind, std::span<const Segment> pieces) const {
    float* masters =
        kind.state.as<float>().data() + kind.pitch() * static_cast<std::int64_t>(rule_.states);
    for (const Segment& piece : pieces)
      kind.widening.add({masters + kind.widening.size(), piece.target, piece.size});
    kind.widening.upload(backend_->space());
  }

  Backend* backend_;
  const FixedPointSum* fixed_point_;
  RuleSize rule_;
  std::vector<Holding> holdings_;  // By tensor.
  Memory sum_of_squares_;
  std::vector<Kind> kinds_;
};

}  // namespace ddp::detail
