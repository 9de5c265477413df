#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/checkpoint/errand.hpp"
#include "ddp/checkpoint/format/folder.hpp"
#include "ddp/checkpoint/format/section.hpp"
#include "ddp/checkpoint/live/live_keeper.hpp"
#include "ddp/checkpoint/load.hpp"
#include "ddp/checkpoint/manager/directory_lock.hpp"
#include "ddp/checkpoint/manager/history.hpp"
#include "ddp/checkpoint/manager/job_notice.hpp"
#include "ddp/checkpoint/manager/saver.hpp"
#include "ddp/checkpoint/state/extras.hpp"
#include "ddp/checkpoint/state/state_dict.hpp"
#include "ddp/checkpoint/state/state_visitor.hpp"
#include "ddp/count.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/stop_signal.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

namespace ddp {

struct CheckpointOptions {
  /// It gets a directory such as `step-000000100` for each checkpoint.
  std::string directory{};
  /// Save at each multiple of this many updates. 0 is never.
  Count every_steps = 0;
  /// Save when this long has passed since the last save. 0 is never.
  std::chrono::duration<double> every_time = std::chrono::minutes{10};
  /// How many of the newest checkpoints stay.
  Count keep = 3;
  /// Whether training goes on during a save. It costs each rank a copy of its share on the host.
  bool background = true;
};

/// What `Checkpoints::after_step` did, the same on every rank.
struct CheckpointReport {
  /// Whether it began a save.
  bool saved = false;
  /// Whether the job has been given notice. The checkpoint is then on the disk: leave the loop.
  bool should_stop = false;
};

/// Saves a trainer and its extras from time to time and on SIGTERM or SIGUSR1, and resumes from the
/// newest sound checkpoint. All its calls are collective. What it saves must outlive it.
class Checkpoints {
 public:
  /// `extras` are as for `Trainer::save`.
  template <class AnyTrainer, class... Extras>
  Checkpoints(CheckpointOptions options, AnyTrainer& trainer, Extras&&... extras)
      : options_{std::move(options)},
        state_{detail::StateAccess::state_of(trainer, std::forward<Extras>(extras)...)},
        now_{[&trainer] {
          return detail::Moment{trainer.steps(), detail::StateAccess::rewrites_of(trainer),
                                detail::StateAccess::rewinds_of(trainer)};
        }} {
    detail::require_lasting<Extras...>();
    start();
  }

  /// Loads the newest sound checkpoint, and warns of each newer one. Returns false if none was ever
  /// completed. Throws if all are damaged, or if the newest sound one does not fit.
  ///
  /// In a job with `min_ranks`, the first call also does all that a `LiveState` does, and reads the
  /// disk only if no rank has the state, or it is sharded.
  bool resume() {
    confirm();
    if (!keeper_) {
      keeper_ = detail::keep_if_elastic(state_);
      if (keeper_ && keeper_->was_restored()) return resume_live();
    }
    std::string damage;
    for (const auto& [step, is_torn] : survey()) {
      std::optional<detail::Load> load;
      try {
        load.emplace(state_, history_.path_of(step));
      } catch (const detail::DamagedCheckpoint& error) {
        if (state_.world->rank() == 0)
          detail::warn(detail::concat(error.what(), is_torn ? "; its save was cut short" : ""));
        if (!is_torn && damage.empty()) damage = error.what();
        history_.mark_damaged(step);
        continue;
      }
      load->restore();
      has_other_run_ = false;
      resumed_ = on_disk_ = now_();
      last_step_ = now_().step;
      return true;
    }
    if (!damage.empty())
      throw detail::CommonError{detail::concat(
          "no checkpoint in ", detail::Quoted{options_.directory}, " is sound: ", damage)};
    errand().together([&] {
      const std::string model =
          detail::Folder{options_.directory}.locate(detail::file_name_of(detail::Section::model));
      if (state_.world->rank() == 0 && detail::Folder::is_checkpoint_file(model))
        detail::throw_error(
            "it is itself a checkpoint; load() it, or name the directory that holds the 'step-' "
            "ones");
    });
    return false;
  }

  /// Call it after each step. It throws if a save in the background has failed.
  [[nodiscard]] CheckpointReport after_step() {
    require_own_directory();
    if (keeper_) keeper_->commit();
    try {
      return save_if_due();
    } catch (const Regrouped&) {
      return {};  // The next step throws it again, and keeps what the program does until then.
    }
  }

  /// Saves now, and returns when that is on the disk.
  void save() { save(/*in_background=*/false); }

  /// Call it after the last step. Returns when that step is on the disk.
  void finish() {
    confirm();
    if (!is_saved()) save();
  }

 private:
  enum News : std::uint8_t { has_notice = 1, is_time_up = 2, is_writing = 4 };

  struct Found {
    std::int64_t step;
    bool is_torn;
  };

  [[nodiscard]] detail::Errand errand() const {
    return {state_, "Checkpoints", "keep checkpoints in", options_.directory};
  }

  CheckpointReport save_if_due() {
    const unsigned news = gather_news();
    if ((news & has_notice) != 0) return stop();
    if ((news & is_writing) == 0) confirm();
    const std::int64_t step = now_().step;
    const std::int64_t every = options_.every_steps;
    if (step < last_step_) last_step_ = step - 1;  // A load has gone back.
    const bool is_due =
        (news & is_time_up) != 0 || (every > 0 && step / every > last_step_ / every);
    if (is_due) save(options_.background);
    return {.saved = is_due};
  }

  void start() {
    errand().together([&] {
      detail::require_path(options_.directory);
      detail::require_at_least(1, options_.keep, "checkpoints", "keep");
      detail::require_at_least(0, options_.every_steps, "checkpoints", "every_steps");
      if (!detail::is_non_negative(options_.every_time.count()))
        detail::throw_error("'every_time' cannot be ", options_.every_time.count(), " s");
      if (state_.world->rank() != 0) return;
      detail::make_writable_directory(options_.directory);
      lock_.claim();
    });
    errand().require_same(detail::concat("every_steps ", options_.every_steps, "\nkeep ",
                                         options_.keep, "\nbackground ",
                                         options_.background ? "on" : "off"));
    const bool is_periodic =
        state_.world->max(options_.every_steps > 0 || options_.every_time.count() > 0);
    if (options_.background && is_periodic) saver_.prepare_for_background(errand());
    for (const Found& found : survey()) has_other_run_ = has_other_run_ || !found.is_torn;
    last_step_ = now_().step;
    if (detail::ElasticContext* elastic = detail::supervisor_of(*state_.world).elastic())
      since_save_ = elastic->since_save[options_.directory];
  }

  /// A save that the regrouping has cut short is due at once.
  bool resume_live() {
    has_other_run_ = false;
    last_step_ = 0;
    for (const auto& [step, is_torn] : survey()) {
      if (!is_torn && step <= now_().step) last_step_ = std::max(last_step_, step);
    }
    if (last_step_ == now_().step) on_disk_ = now_();
    return true;
  }

  /// What rank 0 sees, the newest first.
  std::vector<Found> survey() {
    std::vector<Found> all;
    errand().together([&] {
      if (state_.world->rank() != 0) return;
      for (const std::int64_t step : history_.steps())
        all.push_back({step, history_.is_torn(step)});
    });
    return state_.world->broadcast(all);
  }

  /// Signals and clocks differ between the ranks. What one rank has seen counts for all.
  unsigned gather_news() {
    unsigned own = 0;
    if (saver_.is_writing()) own |= is_writing;
    if (notice_.has_come()) own |= has_notice;
    if (options_.every_time.count() > 0 && since_save_.elapsed() >= options_.every_time)
      own |= is_time_up;
    return detail::control_plane_of(*state_.world)
        .any({.name = "after_step", .object = state_.object}, static_cast<std::uint8_t>(own));
  }

  CheckpointReport stop() {
    notice_.acknowledge();
    try {
      confirm();
    } catch (const detail::CommonError& error) {
      if (state_.world->rank() == 0)
        detail::warn(error.what());  // This last save may still succeed.
    }
    const bool was_saved = is_saved();
    if (!was_saved) save();
    return {.saved = !was_saved, .should_stop = true};
  }

  [[nodiscard]] bool is_saved() const { return saver_.moment() == now_() || resumed_ == now_(); }

  void require_own_directory() const {
    if (!has_other_run_) return;
    throw detail::CommonError{detail::concat(
        detail::Quoted{options_.directory},
        " holds checkpoints already; call resume() first, or choose another directory")};
  }

  void save(bool in_background) {
    require_own_directory();
    confirm();
    const detail::Moment now = now_();
    last_step_ = now.step;
    errand().together([&] {
      if (state_.world->rank() != 0) return;
      detail::supervisor_of(*state_.world).require_membership();
      detail::make_directories(options_.directory);
      lock_.claim();
      if (!on_disk_ || on_disk_->step != now.step || on_disk_->rewinds != now.rewinds)
        history_.make_way_for(now.step);
    });
    on_disk_ = now;
    since_save_ = {};
    saver_.save(now, in_background);
    if (in_background) return;
    since_save_ = {};
    confirm();
  }

  /// The next generation of an elastic job counts its time from the last save that is known to be
  /// whole, so that frequent regroupings cannot put saving off for ever.
  void confirm() {
    saver_.confirm();
    detail::ElasticContext* elastic = detail::supervisor_of(*state_.world).elastic();
    if (elastic == nullptr || !saver_.moment()) return;
    elastic->since_save[options_.directory] = since_save_;
    elastic->is_unsaved = false;
  }

  CheckpointOptions options_;
  detail::StateDict state_;
  detail::JobNotice notice_{detail::supervisor_of(*state_.world)};
  std::function<detail::Moment()> now_;
  detail::DirectoryLock lock_{options_.directory, detail::supervisor_of(*state_.world).job_id()};
  detail::History history_{options_.directory};
  detail::Saver saver_{state_, history_, options_.keep};
  std::unique_ptr<detail::LiveKeeper> keeper_;
  detail::Stopwatch since_save_;
  std::int64_t last_step_ = 0;
  std::optional<detail::Moment> resumed_;
  std::optional<detail::Moment> on_disk_;  // It was the last to be saved or resumed from.
  bool has_other_run_ = false;
};

}  // namespace ddp
