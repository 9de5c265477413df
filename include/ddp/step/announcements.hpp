#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "ddp/detail/function_ref.hpp"
#include "ddp/error.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/store/gradient_store.hpp"
#include "ddp/step/tensor_ref.hpp"

namespace ddp::detail {

/// Turns the arguments of a closure's `ready` and `unused` calls into whole tensors. An argument
/// may be a slice of a gradient, or cover several that are adjacent.
class Announcements {
 public:
  /// A tensor is used if any of its slices is.
  using OnWhole = FunctionRef<void(std::size_t tensor, bool is_used)>;

  Announcements(const ParameterTable& table, const GradientStore& gradients)
      : table_{&table}, gradients_{&gradients}, progress_(table.tensors().size()) {}

  /// Learns the gradients' addresses. Call it once the `Parameter`s have moved into the store.
  void index_gradients() {
    for (std::size_t index = 0; const TensorInfo& tensor : table_->tensors()) {
      if (!tensor.grad.empty()) by_address_.emplace(tensor.grad.data(), index);
      ++index;
    }
    sorted_.assign(by_address_.begin(), by_address_.end());
    std::sort(sorted_.begin(), sorted_.end(),
              [](const auto& a, const auto& b) { return std::less<>{}(a.first, b.first); });
  }

  void begin_pass() {
    for (Progress& progress : progress_) progress.reset();
  }

  /// Calls `on_whole` for each tensor of which `named` is the last part. Throws if `named` is not
  /// the model's, or was announced before.
  void add(const TensorRef& named, bool is_used, OnWhole on_whole) {
    const std::span<const TensorInfo> tensors = table_->tensors();
    if (named.shard != nullptr) {
      const std::size_t index = named.shard->tensor();
      if (index >= tensors.size() || tensors[index].shard != named.shard) throw_unknown(nullptr);
      return add_slice(index, {0, tensors[index].bytes()}, is_used, on_whole);
    }
    if (!named.is_dense)
      throw_error("ready() was given a strided block; its elements must be adjacent in memory");
    for (std::span<const std::byte> rest = named.memory; !rest.empty();) {
      const std::optional<GradientPlace> place = find(rest.data());
      if (!place) throw_unknown(rest.data());
      const std::size_t size =
          std::min(rest.size(), tensors[place->tensor].bytes() - place->offset);
      add_slice(place->tensor, {place->offset, place->offset + size}, is_used, on_whole);
      rest = rest.subspan(size);
    }
  }

  /// Does the same for a tensor that an earlier pass has given to `on_whole`.
  void add_again(std::size_t tensor, bool is_used, OnWhole on_whole) {
    add_slice(tensor, {0, table_->tensors()[tensor].bytes()}, is_used, on_whole);
  }

 private:
  using Slice = std::pair<std::size_t, std::size_t>;  // Its start and its end, in bytes.

  struct Progress {
    std::size_t bytes = 0;
    bool is_used = false;
    /// They are sorted, and are kept only for a tensor that comes in parts.
    std::vector<Slice> slices;

    void reset() {
      bytes = 0;
      is_used = false;
      slices.clear();
    }

    /// Returns false if the slice overlaps an earlier one.
    bool insert(Slice slice) {
      const auto next = std::lower_bound(slices.begin(), slices.end(), slice);
      const bool has_next = next != slices.end();
      const bool has_last = next != slices.begin();
      if ((has_next && next->first < slice.second) || (has_last && next[-1].second > slice.first))
        return false;
      if (has_next && next->first == slice.second) {
        next->first = slice.first;
      } else if (has_last && next[-1].second == slice.first) {
        next[-1].second = slice.second;
      } else {
        slices.insert(next, slice);
      }
      return true;
    }
  };

  [[nodiscard]] std::optional<GradientPlace> find(const std::byte* address) const {
    if (const auto known = by_address_.find(address); known != by_address_.end())
      return GradientPlace{known->second, 0};
    std::optional<GradientPlace> place = gradients_->place_of(address);
    const auto after = std::partition_point(sorted_.begin(), sorted_.end(), [&](const auto& own) {
      return std::less<>{}(own.first, address);
    });
    if (!place && after != sorted_.begin())
      place = {after[-1].second, static_cast<std::size_t>(address - after[-1].first)};
    return place && place->offset < table_->tensors()[place->tensor].bytes() ? place : std::nullopt;
  }

  void add_slice(std::size_t index, Slice slice, bool is_used, OnWhole on_whole) {
    const TensorInfo& tensor = table_->tensors()[index];
    Progress& progress = progress_[index];
    const std::size_t size = slice.second - slice.first;
    // One stage cannot know whether the others use it. Autograd can, for its own tensors.
    if (tensor.partition.is_tied && tensor.hook == nullptr) return;
    if (tensor.is_tied()) {
      // It may be written again for another of its names, so only `unused` counts, once for each.
      progress.bytes += is_used ? 0 : size;
      if (progress.bytes < tensor.bytes()) return;
      progress.bytes -= tensor.bytes();
      return on_whole(index, false);
    }
    if (progress.bytes + size > tensor.bytes() ||
        (size < tensor.bytes() && !progress.insert(slice)))
      throw_error(
          "ready() or unused() was called twice for '", tensor.name,
          "' in one closure or micro-batch",
          size < tensor.bytes() || !progress.slices.empty() ? ", with slices that overlap" : "");
    progress.bytes += size;
    progress.is_used = progress.is_used || is_used;
    if (progress.bytes == tensor.bytes()) on_whole(index, progress.is_used);
  }

  [[noreturn]] void throw_unknown(const std::byte* address) const {
    table_->require_unmoved();
    const std::less<> before;
    for (const TensorInfo& tensor : table_->tensors()) {
      const std::byte* value = tensor.value.data();
      if (!before(address, value) && before(address, value + tensor.value.size()))
        throw_error("ready() takes gradients, but was given the value of '", tensor.name, "'");
    }
    throw_error("ready() was given an unknown gradient: the model's visitor does not name it");
  }

  const ParameterTable* table_;
  const GradientStore* gradients_;
  std::unordered_map<const std::byte*, std::size_t> by_address_;
  std::vector<std::pair<const std::byte*, std::size_t>> sorted_;
  std::vector<Progress> progress_;  // By tensor.
};

}  // namespace ddp::detail
