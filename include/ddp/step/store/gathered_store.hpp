#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "ddp/device/memory.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/step/bucket_layout.hpp"
#include "ddp/step/context.hpp"
#include "ddp/step/formats.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/step/store/parameter_store.hpp"
#include "ddp/step/store/segment_table.hpp"

namespace ddp::detail {

/// Keeps the values under `Zero1` and `Zero2`, where each rank updates its shard and then gathers
/// the rest. They are laid out as the buckets are. Values that the model owns are copies of these.
class GatheredStore final : public ParameterStore {
 public:
  /// Collective.
  GatheredStore(const StepContext& context, std::unique_ptr<GradientStore> gradients)
      : ParameterStore{std::move(gradients)},
        context_{context},
        values_{context.allocate_shared([](const Bucket& bucket) {
          return Array{nullptr, bucket.size, bucket.format.value};
        })} {
    for (const Bucket& bucket : context.buckets()) {
      for (const Slot& slot : bucket.slots) {
        const Array place = values_[bucket].part(slot);
        if (context.tensor(slot).is_value_movable()) {
          context.copy_in(slot, place);
        } else {
          from_model_[bucket.kind].add({place.data, context.tensor(slot).value.data(), slot.size});
          to_model_[bucket.kind].add({context.tensor(slot).value.data(), place.data, slot.size});
          const auto [start, size] = context.layout->owned_of(slot);
          own_from_model_[bucket.kind].add(
              {place.part(start, size).data,
               context.tensor(slot).value.data() + place.type.size_of(start), size});
        }
      }
    }
    for (SegmentTable& table : from_model_) table.upload(context.backend->space());
    for (SegmentTable& table : own_from_model_) table.upload(context.backend->space());
    for (SegmentTable& table : to_model_) table.upload(context.backend->space());
  }

  [[nodiscard]] Memory value_memory(const Slot& slot) const override {
    return values_.share(array_of(slot));
  }

  [[nodiscard]] void* value_at(const Slot& slot, std::int64_t index) const override {
    return array_of(slot).part(index, 1).data;
  }

  void broadcast() override {
    copy(from_model_);
    context_.queue->run({Collective::Kind::broadcast, values_.bytes()});
    copy(to_model_);
  }

  void refresh_shard() override { copy(own_from_model_); }

  /// It also runs after a skipped update, since a GPU's host does not yet know of the skip.
  void publish_shard() override {
    context_.queue->timeline().time(StepEvent::Kind::waiting, [&] {
      for (const Bucket& bucket : context_.buckets()) {
        context_.queue->start({Collective::Kind::all_gather, values_[bucket].bytes(),
                               bucket.format.value, bucket.index});
      }
      context_.queue->await_all();
      copy(to_model_);
    });
  }

  void free() override { values_ = {}; }

  void add_to(MemoryReport& report) const override {
    report.values +=
        std::ssize(values_.bytes()) +
        context_.trained_bytes([](const TensorInfo& own) { return !own.is_value_movable(); });
  }

 private:
  [[nodiscard]] Array array_of(const Slot& slot) const {
    return values_[context_.buckets()[slot.bucket]].part(slot);
  }

  void copy(const PerKind<SegmentTable>& tables) const {
    const std::span<const Format> formats = context_.layout->formats();
    for (std::size_t kind = 0; kind < formats.size(); ++kind) {
      context_.backend->move(tables[kind].all(), formats[kind].value, formats[kind].value,
                             Store::assign);
    }
  }

  StepContext context_;
  BucketArrays values_;
  PerKind<SegmentTable> from_model_;
  PerKind<SegmentTable> own_from_model_;
  PerKind<SegmentTable> to_model_;
};

}  // namespace ddp::detail
