#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/checkpoint/state_dict.hpp"
#include "ddp/checkpoint/tensor_entry.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/ieee_mode.hpp"
#include "ddp/half.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/store/buffers.hpp"

namespace ddp::detail {

/// The host's part of `Ema`: the count of updates, and the average of the buffers. That of the
/// trained tensors is an array of the `OptimizerSet`.
class Average {
 public:
  /// The table and the buffers must outlive it.
  Average(double decay, const ParameterTable& table, Buffers& buffers)
      : decay_{decay}, buffers_{&buffers} {
    for (const TensorInfo& tensor : table.tensors()) {
      if (!tensor.is_trained && !tensor.is_constant && is_float(tensor.type) &&
          tensor.held_shape.size() > 0)
        saved_.emplace_back(&tensor, averaged_.size());
      if (!Buffers::takes_part(tensor)) continue;
      std::size_t size = 0;
      with_float_type(tensor.type, [&]<class T>(T /*zero*/) { size = tensor.bytes() / sizeof(T); });
      averaged_.push_back({&tensor, std::vector<double>(size), std::vector<double>(size)});
    }
  }

  [[nodiscard]] bool has_begun() const { return updates_ > 0; }
  /// Returns the share of the average that the next update keeps.
  [[nodiscard]] double next_decay() const { return has_begun() ? decay_ : 0; }

  /// Reads the buffers. That must come before the update, after which nothing may fail.
  void read_buffers() {
    auto next = averaged_.begin();
    buffers_->read([&](std::span<std::byte> bytes) {
      Averaged& buffer = *next++;
      with_float_type(buffer.tensor->type, [&]<class T>(T /*zero*/) {
        for (std::size_t i = 0; const T x : view_as<T>(bytes))
          buffer.latest[i++] = static_cast<Wide<T>>(x);
      });
    });
  }

  /// Counts an update, and takes in what `read_buffers` has read.
  void end_update() {
    const IeeeMode mode;
    for (Averaged& buffer : averaged_) {
      for (std::size_t i = 0; const double x : buffer.latest) {
        double& average = buffer.average[i++];
        // A mask may hold infinities, whose difference is a NaN.
        average = has_begun() && average != x ? x + (average - x) * decay_ : x;
      }
    }
    ++updates_;
  }

  /// Overwrites the model's floating-point buffers with their averages.
  void write_buffers() const {
    auto next = averaged_.begin();
    buffers_->rewrite([&](std::span<std::byte> bytes) {
      const Averaged& buffer = *next++;
      with_float_type(buffer.tensor->type, [&]<class T>(T /*zero*/) {
        for (std::size_t i = 0; T & x : view_as<T>(bytes))
          x = static_cast<T>(static_cast<Wide<T>>(buffer.average[i++]));
      });
    });
  }

  /// Returns whether the checkpoint has an average. If not, a load starts a new one.
  bool emit(const Scope& scope) {
    const std::int64_t updates =
        scope.save_or_load_optional("averaged_updates", scope.is_saving() ? updates_ : 0);
    if (scope.is_loading()) updates_ = updates;
    if (updates == 0) return false;
    for (const auto& [tensor, index] : saved_) {
      const std::span<double> own =
          tensor->is_held ? averaged_[index].average : std::span<double>{};
      Entry entry = entry_of(*tensor, Distribution::from_rank_0,
                             {std::as_writable_bytes(own).data(), 0, std::ssize(own)});
      entry.type = data_type_of<double>();
      scope.child("average").emit(std::move(entry));
    }
    return true;
  }

 private:
  /// Both arrays are empty for a buffer that does not hold floating-point numbers.
  struct Averaged {
    const TensorInfo* tensor;
    std::vector<double> average;
    std::vector<double> latest;
  };

  double decay_;
  Buffers* buffers_;
  std::vector<Averaged> averaged_;
  // The buffers of all stages that have an average, each with its index in `averaged_` if held.
  std::vector<std::pair<const TensorInfo*, std::size_t>> saved_;
  std::int64_t updates_ = 0;
};

}  // namespace ddp::detail
