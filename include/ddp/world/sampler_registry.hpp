#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "ddp/detail/crc32c.hpp"

namespace ddp::detail {

/// What the samplers of one world have dealt. Samplers never communicate, so a trainer reads this
/// in each step, to find ranks that deal differently and data that comes again after a resume.
/// Any thread may use it.
class SamplerRegistry {
 public:
  /// Where a sampler stood after it had dealt a batch. It is stored as five integers.
  struct Position {
    /// The checksum of the options that decide the order of the samples.
    std::int64_t order = 0;
    /// How many samples it has passed, over all epochs.
    std::int64_t passed = 0;
    std::int64_t global_batch = 0;
    /// 1 if a new sampler would go on as this one does, as after an epoch that is not shuffled.
    std::int64_t is_as_new = 0;
    /// The global batch that the sampler was built with.
    std::int64_t initial_batch = 0;

    friend bool operator==(const Position&, const Position&) = default;
  };

  /// A sampler's last batch.
  struct Batch {
    Position position;
    std::int64_t micro_batch = 1;
    /// The place of this rank's first micro-batch among those of the batch.
    std::int64_t first_micro_batch = 0;
  };

  /// The record of one sampler, which owns it.
  struct Record {
    std::string options;
    std::int64_t order = 0;
    Batch last{};
    /// The thread that dealt it. Another than the trainer's may run ahead of the step.
    std::thread::id thread{};
    /// Its number among the batches of all samplers, from 1.
    std::int64_t serial = 0;
  };

  /// `options` names all that decides the order of the samples.
  [[nodiscard]] std::shared_ptr<Record> add(const std::string& options) {
    auto record = std::make_shared<Record>(Record{options, crc32c(options)});
    const std::lock_guard lock{mutex_};
    std::erase_if(records_, [](const auto& old) { return old.expired(); });
    records_.push_back(record);
    return record;
  }

  void note_batch(Record& record, const Batch& batch) {
    const std::lock_guard lock{mutex_};
    record.last = batch;
    record.serial = ++batches_;
    record.thread = std::this_thread::get_id();
  }

  /// Calls `use(record, is_in_step)` for each sampler, in the order in which they were built. One
  /// is in step if this thread has dealt its last batch.
  void for_each(const auto& use) const {
    const std::lock_guard lock{mutex_};
    for (const std::weak_ptr<Record>& weak : records_) {
      if (const auto record = weak.lock())
        use(*record, record->thread == std::this_thread::get_id());
    }
  }

  /// How many batches all samplers have dealt.
  [[nodiscard]] std::int64_t batches() const {
    const std::lock_guard lock{mutex_};
    return batches_;
  }

  /// Replaces `positions` by those of the samplers that are in step, and have dealt a batch since
  /// `batches()` returned `since`.
  void list_positions(std::int64_t since, std::vector<Position>& positions) const {
    positions.clear();
    for_each([&](const Record& record, bool is_in_step) {
      if (is_in_step && record.serial > since) positions.push_back(record.last.position);
    });
  }

  /// After a regrouping, makes each of these samplers deal its next batch at the size that it had.
  void repeat_batch_sizes(std::span<const Position> positions) {
    const std::lock_guard lock{mutex_};
    for (const Position& position : positions)
      next_batch_sizes_[{position.order, position.initial_batch}] = position.global_batch;
  }

  /// A sampler that is now built with another size keeps that, as it does after a load.
  [[nodiscard]] std::optional<std::int64_t> take_batch_size(const Record& record,
                                                            std::int64_t initial_batch) {
    const std::lock_guard lock{mutex_};
    const auto found = next_batch_sizes_.extract({record.order, initial_batch});
    return found ? std::optional{found.mapped()} : std::nullopt;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<Record>> records_;
  std::map<std::pair<std::int64_t, std::int64_t>, std::int64_t> next_batch_sizes_;
  std::int64_t batches_ = 0;
};

}  // namespace ddp::detail
