#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "ddp/checkpoint/catalog.hpp"
#include "ddp/checkpoint/errand.hpp"
#include "ddp/checkpoint/manager/history.hpp"
#include "ddp/checkpoint/manager/snapshot.hpp"
#include "ddp/checkpoint/save.hpp"
#include "ddp/checkpoint/state/state_dict.hpp"
#include "ddp/detail/posix/thread.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// Identifies a trainer's state. The step alone does not, since a load may go back to an earlier
/// one.
struct Moment {
  std::int64_t step = 0;
  std::int64_t rewrites = 0;
  /// How many of those were loads that went back.
  std::int64_t rewinds = 0;

  friend bool operator==(const Moment&, const Moment&) = default;
};

/// Saves into a history, one checkpoint at a time, at once or on a thread of its own.
class Saver {
 public:
  /// The state and the history must outlive it.
  Saver(const StateDict& state, History& history, std::int64_t keep)
      : state_{&state}, history_{&history}, keep_{keep} {}

  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;

  /// Waits for the disk, but for no peer.
  ~Saver() {
    if (thread_.joinable()) thread_.join();
    if (save_ && !save_->complaint().empty()) warn(save_->complaint());
  }

  /// Collective. Makes room for the snapshots ahead of time.
  void prepare_for_background(const Errand& errand) {
    const Catalog catalog{*state_, errand, {}};
    errand.together([&] { snapshot_.reserve(catalog.bytes()); });
  }

  /// Collective. Waits for the previous save first.
  void save(Moment moment, bool in_background) {
    confirm();
    save_ = std::make_unique<Save>(*state_, history_->path_of(moment.step), /*is_managed=*/true);
    moment_ = moment;
    has_failed_ = false;
    if (!in_background) {
      write([&](Catalog::Share use) { save_->catalog().for_each_share(*state_, use); });
      return confirm();
    }
    save_->attempt([&] { snapshot_.take(save_->catalog(), *state_); });
    is_writing_ = true;
    try {
      thread_ = start_helper_thread("ddp-save", [this] { write_snapshot(); });
    } catch (const Error&) {
      write_snapshot();
    }
  }

  [[nodiscard]] bool is_writing() const { return is_writing_; }

  /// That of the last save, unless it is known to have failed.
  [[nodiscard]] std::optional<Moment> moment() const {
    return has_failed_ ? std::nullopt : moment_;
  }

  /// Collective. Returns when the last save is durable, or throws its failure on every rank, once.
  void confirm() {
    if (thread_.joinable()) thread_.join();
    if (!save_) return;
    has_failed_ = true;
    if (std::exchange(save_, nullptr)->confirm()) tidy();
    if (moment_) history_->mark_rewritten(moment_->step);
    has_failed_ = false;
  }

 private:
  /// For the rank that has committed.
  void tidy() const {
    if (moment_)
      history_->tidy(moment_->step, keep_,
                     [&] { supervisor_of(*state_->world).require_membership(); });
  }

  void write(Save::Shares shares) {
    if (save_->write(shares)) tidy();
  }

  void write_snapshot() {
    write([&](Catalog::Share use) { snapshot_.for_each_share(use); });
    is_writing_ = false;
  }

  const StateDict* state_;
  History* history_;
  std::int64_t keep_;
  Snapshot snapshot_;
  std::unique_ptr<Save> save_;  // Until it is confirmed.
  std::optional<Moment> moment_;
  bool has_failed_ = false;
  std::atomic<bool> is_writing_ = false;
  std::thread thread_;
};

}  // namespace ddp::detail
