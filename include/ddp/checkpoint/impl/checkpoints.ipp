#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "ddp/checkpoint/checkpoints.hpp"
#include "ddp/checkpoint/format/directory.hpp"
#include "ddp/checkpoint/io/file_operation.hpp"
#include "ddp/checkpoint/io/history.hpp"
#include "ddp/checkpoint/io/load.hpp"
#include "ddp/checkpoint/io/save.hpp"
#include "ddp/checkpoint/io/saver.hpp"
#include "ddp/checkpoint/snapshotter.hpp"
#include "ddp/detail/clock.hpp"
#include "ddp/detail/numeric.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/stop_signal.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/world/control_plane.hpp"
#include "ddp/world/elastic_context.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp {
namespace detail {

DDP_DECL void save_checkpoint(const StateDict& state, const std::string& directory) {
  Save save{state, directory, /*is_managed=*/false};
  save.write(state);
  save.confirm();
}

DDP_DECL void load_checkpoint(const StateDict& state, const std::string& directory) {
  Load{state, directory}.restore();
}

/// A `StopSignal` that an elastic job remembers from one generation to the next.
class JobStopSignal {
 public:
  explicit JobStopSignal(const Supervisor& supervisor) : supervisor_{&supervisor} {
    ElasticContext* elastic = supervisor.elastic();
    if (elastic == nullptr) return;
    elastic->stop_signal.reset();
    was_received_ = elastic->has_stop_signal;
  }

  JobStopSignal(const JobStopSignal&) = delete;
  JobStopSignal& operator=(const JobStopSignal&) = delete;

  ~JobStopSignal() {
    ElasticContext* elastic = supervisor_->elastic();
    if (elastic == nullptr) return;
    elastic->has_stop_signal = was_received_;
    if (supervisor_->abort_state().is_regrouping()) elastic->stop_signal = std::move(stop_signal_);
  }

  [[nodiscard]] bool was_received() {
    return was_received_ = stop_signal_->take() != 0 || was_received_;
  }
  /// Call it when any rank has received the signal.
  void acknowledge() {
    was_received_ = true;
    if (!std::exchange(is_acknowledged_, true)) StopSignal::listen_for_good();
  }

 private:
  const Supervisor* supervisor_;
  std::shared_ptr<StopSignal> stop_signal_ = std::make_shared<StopSignal>();
  bool was_received_ = false;
  bool is_acknowledged_ = false;
};

/// Implements `Checkpoints`, whose comments describe the public functions.
class CheckpointManager {
 public:
  CheckpointManager(CheckpointOptions options, StateDict state, std::function<StateVersion()> now)
      : options_{std::move(options)}, state_{std::move(state)}, now_{std::move(now)} {
    operation().run_on_all_ranks([&] {
      require_path(options_.directory);
      require_at_least(1, options_.keep, "checkpoints", "keep");
      require_at_least(0, options_.every_steps, "checkpoints", "every_steps");
      if (!is_non_negative(options_.every_time.count()))
        throw_error("'every_time' cannot be ", options_.every_time.count(), " s");
      if (state_.world->rank() != 0) return;
      make_writable_directory(options_.directory);
      lock_.claim();
    });
    operation().require_same_text(concat("every_steps ", options_.every_steps, "\nkeep ",
                                         options_.keep, "\nbackground ",
                                         options_.background ? "on" : "off"));
    const bool is_periodic =
        state_.world->max(options_.every_steps > 0 || options_.every_time.count() > 0);
    if (options_.background && is_periodic) saver_.prepare_for_background(operation());
    for (const Found& found : list_checkpoints()) has_other_run_ = has_other_run_ || !found.is_torn;
    last_step_ = now_().step;
    if (ElasticContext* elastic = supervisor_of(*state_.world).elastic())
      since_save_ = elastic->since_save[options_.directory];
  }

  bool resume() {
    confirm();
    if (!snapshotter_) {
      snapshotter_ = make_snapshotter_if_elastic(state_);
      if (snapshotter_ && snapshotter_->was_restored()) return resume_from_snapshot();
    }
    std::string damage;
    for (const auto& [step, is_torn] : list_checkpoints()) {
      std::optional<Load> load;
      try {
        load.emplace(state_, history_.path_of(step));
      } catch (const DamagedCheckpoint& error) {
        if (state_.world->rank() == 0)
          warn(concat(error.what(), is_torn ? "; its save was cut short" : ""));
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
      throw CommonError{
          concat("no checkpoint in ", Quoted{options_.directory}, " is sound: ", damage)};
    operation().run_on_all_ranks([&] {
      const std::string model = Folder{options_.directory}.locate(file_name_of(Section::model));
      if (state_.world->rank() == 0 && Folder::is_checkpoint_file(model))
        throw_error(
            "it is itself a checkpoint; load() it, or name the directory that holds the 'step-' "
            "ones");
    });
    return false;
  }

  [[nodiscard]] CheckpointReport after_step() {
    require_own_directory();
    if (snapshotter_) snapshotter_->commit();
    try {
      return save_if_due();
    } catch (const Regrouped&) {
      return {};  // The next step throws it again, after it has copied the program's changes.
    }
  }

  void save() { save(/*in_background=*/false); }

  void finish() {
    confirm();
    if (!is_saved()) save();
  }

 private:
  enum Flag : std::uint8_t { has_stop_signal = 1, is_time_up = 2, is_writing = 4 };

  struct Found {
    std::int64_t step;
    bool is_torn;
  };

  [[nodiscard]] FileOperation operation() const {
    return {state_, "Checkpoints", "keep checkpoints in", options_.directory};
  }

  CheckpointReport save_if_due() {
    const unsigned flags = gather_flags();
    if ((flags & has_stop_signal) != 0) return stop();
    if ((flags & is_writing) == 0) confirm();
    const std::int64_t step = now_().step;
    const std::int64_t every = options_.every_steps;
    if (step < last_step_) last_step_ = step - 1;  // A load has restored an earlier step.
    const bool is_due =
        (flags & is_time_up) != 0 || (every > 0 && step / every > last_step_ / every);
    if (is_due) save(options_.background);
    return {.saved = is_due};
  }

  /// Continues from an elastic snapshot. A save that the regrouping interrupted is due at once.
  bool resume_from_snapshot() {
    has_other_run_ = false;
    last_step_ = 0;
    for (const auto& [step, is_torn] : list_checkpoints()) {
      if (!is_torn && step <= now_().step) last_step_ = std::max(last_step_, step);
    }
    if (last_step_ == now_().step) on_disk_ = now_();
    return true;
  }

  /// Collective. Returns the checkpoints that rank 0 sees, the newest first.
  std::vector<Found> list_checkpoints() {
    std::vector<Found> all;
    operation().run_on_all_ranks([&] {
      if (state_.world->rank() != 0) return;
      for (const std::int64_t step : history_.steps())
        all.push_back({step, history_.is_torn(step)});
    });
    return state_.world->broadcast(all);
  }

  /// Collective. Returns the union of all ranks' flags, since their signals and clocks differ.
  unsigned gather_flags() {
    unsigned own = 0;
    if (saver_.is_writing()) own |= is_writing;
    if (stop_signal_.was_received()) own |= has_stop_signal;
    if (options_.every_time.count() > 0 && since_save_.elapsed() >= options_.every_time)
      own |= is_time_up;
    return control_plane_of(*state_.world)
        .any({.name = "after_step", .object = state_.object}, static_cast<std::uint8_t>(own));
  }

  CheckpointReport stop() {
    stop_signal_.acknowledge();
    try {
      confirm();
    } catch (const CommonError& error) {
      if (state_.world->rank() == 0) warn(error.what());  // This last save may still succeed.
    }
    const bool was_saved = is_saved();
    if (!was_saved) save();
    return {.saved = !was_saved, .should_stop = true};
  }

  [[nodiscard]] bool is_saved() const { return saver_.version() == now_() || resumed_ == now_(); }

  void require_own_directory() const {
    if (!has_other_run_) return;
    throw CommonError{
        concat(Quoted{options_.directory},
               " holds checkpoints already; call resume() first, or choose another directory")};
  }

  void save(bool in_background) {
    require_own_directory();
    confirm();
    const StateVersion now = now_();
    last_step_ = now.step;
    operation().run_on_all_ranks([&] {
      if (state_.world->rank() != 0) return;
      supervisor_of(*state_.world).require_membership();
      make_directories(options_.directory);
      lock_.claim();
      if (!on_disk_ || on_disk_->step != now.step || on_disk_->rewinds != now.rewinds)
        history_.abandon_if_present(now.step);
    });
    on_disk_ = now;
    since_save_ = {};
    saver_.save(now, in_background);
    if (in_background) return;
    since_save_ = {};
    confirm();
  }

  /// Waits for the last save. The next generation of an elastic job counts `every_time` from the
  /// last confirmed save, so that frequent regroupings cannot postpone saving forever.
  void confirm() {
    saver_.confirm();
    ElasticContext* elastic = supervisor_of(*state_.world).elastic();
    if (elastic == nullptr || !saver_.version()) return;
    elastic->since_save[options_.directory] = since_save_;
    elastic->is_unsaved = false;
  }

  CheckpointOptions options_;
  StateDict state_;
  JobStopSignal stop_signal_{supervisor_of(*state_.world)};
  std::function<StateVersion()> now_;
  DirectoryLock lock_{options_.directory, supervisor_of(*state_.world).job_id()};
  History history_{options_.directory};
  Saver saver_{state_, history_, options_.keep};
  std::unique_ptr<Snapshotter> snapshotter_;
  Stopwatch since_save_;
  std::int64_t last_step_ = 0;
  std::optional<StateVersion> resumed_;
  std::optional<StateVersion> on_disk_;  // It was saved or resumed from most recently.
  bool has_other_run_ = false;
};

DDP_DECL std::shared_ptr<CheckpointManager> make_checkpoint_manager(
    CheckpointOptions options, StateDict state, std::function<StateVersion()> now) {
  return std::make_shared<CheckpointManager>(std::move(options), std::move(state), std::move(now));
}

}  // namespace detail

DDP_DECL bool Checkpoints::resume() { return manager_->resume(); }
DDP_DECL CheckpointReport Checkpoints::after_step() { return manager_->after_step(); }
DDP_DECL void Checkpoints::save() { manager_->save(); }
DDP_DECL void Checkpoints::finish() { manager_->finish(); }

}  // namespace ddp
