#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ddp/detail/numeric.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/device/fingerprint.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/error.hpp"
#include "ddp/half.hpp"
#include "ddp/model/parameter_table.hpp"
#include "ddp/step/bucket_layout.hpp"
#include "ddp/step/checks/check_level.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/store/bucket_arrays.hpp"
#include "ddp/step/store/gradient_store.hpp"
#include "ddp/step/unused_tensors.hpp"

namespace ddp::detail {

/// Finds closures whose gradients do not match what they told the trainer, by fingerprints that the
/// device takes along the way. The host reads those only in a full check, after a closure
/// without a count, after `reduce`, and after a step that was not finite.
class GradientCheck {
 public:
  GradientCheck(Backend& backend, const ParameterTable& table, const BucketLayout& layout)
      : backend_{&backend},
        table_{&table},
        layout_{&layout},
        on_device_{backend.space().allocate((first_of_tensors + moments * table.tensors().size()) *
                                            sizeof(Word))},
        words_(on_device_.as<Word>().size()),
        notes_(table.tensors().size()) {
    for (std::int64_t place = 0; const Bucket& bucket : layout.buckets())
      first_places_.push_back(std::exchange(place, place + bucket.size));
  }

  [[nodiscard]] bool is_full_check() const { return is_full_check_; }

  /// Returns whether complete buckets must wait, so that a write after `ready` still shows. A
  /// framework's gradients need no such wait, since the framework refuses that write by itself.
  [[nodiscard]] bool holds_buckets_back() const { return holds_back_; }

  void begin_step(const CheckLevel& level) {
    sampling_ = level.sampling_of(*layout_);
    // A framework guards its own gradients, so only the first of many closures reads all of them.
    later_sampling_ = level.usual_sampling_of(*layout_);
    is_full_check_ = level.is_full_check();
    holds_back_ = false;
    if (is_full_check_) {
      std::fill(notes_.begin(), notes_.end(), Notes{});
      for_each_own_gradient([&](std::size_t /*tensor*/) {
        holds_back_ = level.holds_buckets_back();
        later_sampling_ = sampling_;
      });
    }
    is_first_closure_ = true;
    clear_words(non_finite, 1);
  }

  // The reducer calls these for each closure, in this order.

  void before_zeroing() {
    if (!is_first_closure_) sampling_ = later_sampling_;
    clear_words(change, is_full_check_ ? words_.size() - change : 1);
    if (is_full_check_ && !is_first_closure_)
      for_each_own_gradient([&](std::size_t tensor) { take(tensor, found); });
  }

  /// Called for each bucket whose gradients accumulate in place.
  void note_kept(const Bucket& bucket, const Segments& gradients) {
    sample(bucket, gradients, -1);
    for (const Slot& slot : bucket.slots) {
      if (is_followed(slot.tensor)) take(slot.tensor, started);
    }
  }

  void note_ready(std::size_t tensor) {
    if (!is_followed(tensor)) return;
    notes_[tensor].is_announced = true;
    take(tensor, announced);
  }

  /// Called for each bucket before it is reduced, or else when the closure has returned.
  void note_final(const Bucket& bucket, const Segments& gradients) {
    sample(bucket, gradients, 1);
    for (const Slot& slot : bucket.slots) {
      if (is_followed(slot.tensor) || (is_full_check_ && bucket.format.is_fixed_point()))
        take(slot.tensor, ended);
    }
  }

  /// Called under `Reproducible` for each bucket, with this rank's integers.
  void note_integers(const Bucket& bucket, const Array& whole) {
    for (const Slot& slot : bucket.slots) {
      if (is_full_check_) fingerprint(whole.part(slot), word_of(slot.tensor, encoded));
    }
  }

  void note_returned(const Loss& loss, const UnusedTensors& unused) {
    is_first_closure_ = false;
    is_empty_ = loss.count == 0 && loss.sum == 0;
    if (is_full_check_)
      for_each_own_gradient(
          [&](std::size_t tensor) { notes_[tensor].is_unused = unused.is_marked(tensor); });
  }

  /// Throws, naming the tensor, if the closure broke a rule. On a GPU it may wait for all that is
  /// enqueued. `is_user_closure` is false for an empty closure that the trainer runs by itself.
  void verify(bool is_user_closure) {
    if (!is_full_check_ && !(is_empty_ && is_user_closure)) return;
    read_words();
    if (is_empty_ && words_[change] != 0 && words_[non_finite] == 0)
      throw_error(
          "a closure added to the gradients, but returned a count of 0; return the number of its "
          "samples, or add nothing. In a pipeline, the last stage gives that to report()");
    for (std::size_t tensor = 0; is_full_check_ && tensor < notes_.size(); ++tensor)
      verify_tensor(tensor);
  }

  /// Called after `verify` if the trainer has zeroed the gradients since the closure.
  void note_cleared() {
    for (std::size_t tensor = 0; is_full_check_ && tensor < notes_.size(); ++tensor)
      notes_[tensor].last_ended = 0;
  }

  /// Called before a pass that follows a reduction, which has replaced the gradients by their sums.
  void forget_gradients() {
    is_first_closure_ = true;
    note_cleared();
  }

  // These are called after a step's closures.

  /// Called when `reduce` returns to the program.
  void note_paused(const GradientStore& gradients) {
    clear_words(change, is_full_check_ ? words_.size() - change : 1);
    sample_all(gradients, -1);
    if (is_full_check_) for_each_own_gradient([&](std::size_t tensor) { take(tensor, found); });
  }

  /// Throws if the program has written a gradient since `note_paused`. What the update reads
  /// depends on the storage and the stage, so such a write would count only by chance.
  void require_unchanged(const GradientStore& gradients) {
    constexpr const char* fault =
        " changed between reduce() and step(); write it only inside a closure, and clip with "
        "ddp::ClipNorm";
    sample_all(gradients, 1);
    if (is_full_check_) for_each_own_gradient([&](std::size_t tensor) { take(tensor, ended); });
    read_words();
    for (std::size_t tensor = 0; is_full_check_ && tensor < notes_.size(); ++tensor) {
      if (words_[index_of(tensor, found)] != words_[index_of(tensor, ended)])
        throw_error("the gradient of '", table_->tensors()[tensor].name, "'", fault);
    }
    if (words_[change] != 0) throw_error("a gradient", fault);
  }

  /// After a full check, returns a number for each tensor: 1 if a gradient was not zero, plus 2
  /// if its integers were not.
  [[nodiscard]] std::vector<std::uint8_t> nonzero_gradients() const {
    std::vector<std::uint8_t> all;
    all.reserve(notes_.size());
    for (const Notes& notes : notes_) all.push_back(notes.nonzero);
    return all;
  }

  /// Returns the first tensor, in the order of the buckets, in which a number was seen that is not
  /// finite.
  [[nodiscard]] std::optional<std::size_t> find_non_finite() {
    read_words();
    if (words_[non_finite] == 0) return std::nullopt;
    const auto place = static_cast<std::int64_t>(~words_[non_finite]);
    const auto index = std::upper_bound(first_places_.begin(), first_places_.end(), place) -
                       first_places_.begin() - 1;
    const std::vector<Slot>& slots = layout_->buckets()[static_cast<std::size_t>(index)].slots;
    const std::int64_t offset = place - first_places_[static_cast<std::size_t>(index)];
    return std::partition_point(slots.begin(), slots.end(),
                                [&](const Slot& slot) { return slot.offset <= offset; })[-1]
        .tensor;
  }

  /// Scans this rank's piece of a reduced gradient, for `find_non_finite`.
  void note_reduced(const Slot& slot, const Array& part) {
    backend_->fingerprint({.segments = Segments::of(nullptr, part.data, part.size),
                           .first_place = first_places_[slot.bucket] + slot.offset,
                           .sum = word(change),
                           .non_finite = word(non_finite),
                           .exponent = exponent_bits(part.type)},
                          part.type.bytes);
  }

 private:
  using Word = std::uint64_t;
  /// `change` is the sum of the samples at a closure's end, less those at its start.
  enum Place : std::uint8_t { non_finite, change, first_of_tensors };
  /// The moments at which a tensor's gradient is read. It is `found` as the program left it between
  /// two closures.
  enum Moment : std::uint8_t { found, started, announced, ended, encoded, moments };

  struct Notes {
    Word last_ended = 0;
    bool is_announced = false;
    bool is_unused = false;
    std::uint8_t nonzero = 0;
  };

  [[nodiscard]] Word* word(std::size_t index) const { return on_device_.as<Word>().data() + index; }

  static std::size_t index_of(std::size_t tensor, Moment moment) {
    return first_of_tensors + tensor * moments + moment;
  }
  [[nodiscard]] Word* word_of(std::size_t tensor, Moment moment) const {
    return word(index_of(tensor, moment));
  }

  void clear_words(std::size_t first, std::size_t count) const {
    const DataType type = layout_->formats().front().wide;
    clear(*backend_, {reinterpret_cast<std::byte*>(word(first)),
                      static_cast<std::int64_t>(count * sizeof(Word) / type.bytes), type});
  }

  void read_words() {
    const std::size_t count = is_full_check_ ? words_.size() : std::size_t{first_of_tensors};
    MemorySpace{}.copy(std::as_bytes(on_device_.as<Word>().first(count)), words_.data(),
                       backend_->space());
  }

  [[nodiscard]] bool is_followed(std::size_t tensor) const {
    return is_full_check_ && table_->tensors()[tensor].hook == nullptr;
  }

  /// Calls `use` for the gradients that the program's own code writes, and not a framework.
  void for_each_own_gradient(const auto& use) const {
    for (std::size_t index = 0; const TensorInfo& tensor : table_->tensors()) {
      if (tensor.is_trained && tensor.is_held && tensor.hook == nullptr) use(index);
      ++index;
    }
  }

  void fingerprint(const Array& array, Word* sum) const {
    backend_->fingerprint({.segments = Segments::of(nullptr, array.data, array.size), .sum = sum},
                          array.type.bytes);
  }

  /// A sharded gradient that has no memory counts as zero.
  void take(std::size_t index, Moment moment) const {
    const TensorInfo& tensor = table_->tensors()[index];
    if (tensor.shard != nullptr && !tensor.shard->has_grad()) return;
    const std::span<std::byte> gradient =
        tensor.shard != nullptr ? tensor.memory->open_grad() : tensor.grad;
    fingerprint({gradient.data(), tensor.shape.size(), tensor.type}, word_of(index, moment));
  }

  void sample(const Bucket& bucket, const Segments& gradients, std::int64_t factor) const {
    backend_->fingerprint({gradients, first_places_[bucket.index], sampling_, word(change), factor,
                           word(non_finite), exponent_bits(bucket.format.value)},
                          bucket.format.value.bytes);
  }

  void sample_all(const GradientStore& gradients, std::int64_t factor) const {
    for (const Bucket& bucket : layout_->buckets()) {
      backend_->fingerprint(
          {gradients.local(bucket), first_places_[bucket.index], sampling_, word(change), factor},
          bucket.format.value.bytes);
    }
  }

  void verify_tensor(std::size_t index) {
    const TensorInfo& tensor = table_->tensors()[index];
    const auto at = [&](Moment moment) { return words_[index_of(index, moment)]; };
    const auto refuse = [&](const char* fault) {
      throw_error("the gradient of '", tensor.name, "' ", fault);
    };
    Notes& notes = notes_[index];
    if (tensor.hook == nullptr) {
      if (tensor.shard == nullptr && at(found) != notes.last_ended)
        refuse(
            "changed between two closures of a step; write it only inside a closure, and scale the "
            "loss or the count instead");
      if (notes.is_announced && at(announced) != at(ended))
        refuse(
            "changed after ready() or unused() had announced it; make that call after the last "
            "write");
      if (notes.is_unused && at(started) != at(ended))
        refuse("was written by a closure that called it unused(); call ready() instead");
    }
    notes = {.last_ended = at(ended),
             .nonzero = static_cast<std::uint8_t>(notes.nonzero | (at(ended) != 0 ? 1U : 0U) |
                                                  (at(encoded) != 0 ? 2U : 0U))};
  }

  Backend* backend_;
  const ParameterTable* table_;
  const BucketLayout* layout_;
  Memory on_device_;
  std::vector<Word> words_;
  std::vector<Notes> notes_;                // By tensor.
  std::vector<std::int64_t> first_places_;  // By bucket.
  Sampling sampling_;
  Sampling later_sampling_;
  bool is_full_check_ = false;
  bool holds_back_ = false;
  bool is_first_closure_ = true;
  bool is_empty_ = false;
};

}  // namespace ddp::detail
