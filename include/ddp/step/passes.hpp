#pragma once

#include <cstddef>
#include <optional>

#include "ddp/error.hpp"
#include "ddp/policy/observer/step_event.hpp"
#include "ddp/policy/sharding.hpp"
#include "ddp/step/backend/timeline.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/books/usage.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/named.hpp"
#include "ddp/step/pass.hpp"
#include "ddp/step/readiness.hpp"
#include "ddp/step/state/site.hpp"
#include "ddp/step/state/stores.hpp"
#include "ddp/step/value_guard.hpp"
#include "ddp/world/world.hpp"

namespace ddp::detail {

/// Runs a step's closures, and takes each gradient from its announcement to the wire.
template <Sharding S>
class Passes {
 public:
  Passes(const Site& site, Stores<S>& stores) : site_{site}, stores_{&stores} {}

  /// Once the layout's `Parameter`s have moved.
  void find_gradients() { readiness_ = {*site_.layout, *site_.placement}; }

  /// Collective if gradients are sharded.
  Loss run(const Pass& pass) {
    if (site_.fixed_point != nullptr)
      site_.fixed_point->set_factor(pass.gradient_scale / pass.loss_scale);
    if constexpr (S::shards_gradients) does_any_rank_run(true);
    return run_here(pass, /*is_programs=*/true);
  }

  /// Collective. After this rank's last closure, which may not have been known to be the last.
  /// Where every pass communicates, the rank goes along with those that its peers have left.
  void complete(bool has_run_last, Usage& usage) {
    const auto nothing = [](Backward& /*pass*/) { return Loss{}; };
    if constexpr (S::shards_gradients) {
      while (does_any_rank_run(false)) run_here({nothing, &usage}, /*is_programs=*/false);
    } else if (!has_run_last) {
      run_here({nothing, &usage}, /*is_programs=*/false);
    }
    supervisor_of(*site_.world).enter(site_.call("step"));
    timeline().time({StepEvent::Kind::waiting}, [&] {
      stores_->gradients.complete();
      if (site_.fixed_point != nullptr) site_.fixed_point->share_faults();
    });
    if constexpr (!S::shards_gradients) verify_after_sending(has_run_last);
  }

 private:
  [[nodiscard]] Timeline& timeline() const { return site_.backend->timeline(); }

  bool does_any_rank_run(bool does_this_one) {
    return control_plane_of(*site_.world)
               .any(site_.call("accumulate or step"), does_this_one ? 1 : 0) != 0;
  }

  /// Collective. The check reads from the device, and only the backend's wait has a deadline.
  void verify_after_sending(bool is_programs) {
    if (site_.check->is_thorough()) site_.backend->await_decision();
    site_.check->verify(is_programs);
  }

  /// The model's storage is looked at before each time that it is touched.
  Loss run_here(const Pass& pass, bool is_programs) {
    const bool sends = pass.is_last || S::shards_gradients;
    const auto on_ready = [&](const TensorRef& gradient, bool is_used) {
      if (const auto tensor = readiness_.find(gradient, locate(gradient))) {
        if (readiness_.announce(*tensor)) {
          timeline().note_ready(*tensor);
          site_.check->note_ready(*tensor);
        }
        if (!is_used) pass.usage->mention(*tensor);
      }
      if (sends) release_buckets(buckets_to_hold_back(), /*sends=*/true);
    };
    site_.layout->require_unmoved();
    Backward backward = make_backward(on_ready, begin_pass(), pass.loss_scale);
    Loss loss;
    timeline().time({StepEvent::Kind::compute},
                    [&] { loss = pass.call(backward, site_.layout->hooks(), *site_.backend); });
    if (pass.loss_scale != 1 && loss.count > 0 && !has_read_loss_scale(backward) &&
        !pass.usage->are_all_left_out()) {
      throw_error("the loss scale is ", pass.loss_scale,
                  ", but a closure has not read it; multiply its loss or its gradient by "
                  "pass.loss_scale()");
    }
    site_.check->note_returned(loss, *pass.usage);
    pass.usage->end_closure(loss);
    site_.layout->require_unmoved();
    if constexpr (S::shards_gradients && !S::shards_values) {
      // Sending may wait for a peer that is in a call of the world, which must then be noticed.
      supervisor_of(*site_.world).enter(site_.call("the end of a closure"));
    }
    readiness_.announce_all();
    release_buckets(0, sends);
    end_pass(pass);
    if constexpr (S::shards_gradients) verify_after_sending(is_programs);
    // The last closure's buckets are still on their way, so `complete` verifies that one.
    if (!sends) site_.check->verify(is_programs);
    site_.first_norm->end_pass(loss);
    return loss;
  }

  [[nodiscard]] std::optional<std::size_t> locate(const TensorRef& gradient) const {
    if constexpr (S::shards_gradients) {
      if (!gradient.memory.empty()) return stores_->gradients.tensor_at(gradient.memory.data());
    }
    return std::nullopt;
  }

  ValueLender* begin_pass() {
    readiness_.restart();
    site_.check->before_zeroing();
    stores_->gradients.begin_pass();
    if constexpr (S::shards_values) {
      stores_->lockstep.begin_pass();
      return &stores_->lockstep;
    } else {
      return nullptr;
    }
  }

  /// Sharded gradients have no room for all buckets at once.
  [[nodiscard]] std::size_t buckets_to_hold_back() const {
    if (!site_.check->holds_buckets_back()) return 0;
    return S::shards_gradients ? 1 : site_.buckets().size();
  }

  void release_buckets(std::size_t held_back, bool sends) {
    while (const Bucket* bucket = readiness_.release(held_back)) {
      site_.check->note_final(*bucket, stores_->gradients.unsent(*bucket));
      if (!sends) continue;
      if constexpr (S::shards_values) {
        stores_->lockstep.mark_sendable();
      } else {
        stores_->gradients.send(*bucket);
      }
    }
  }

  void end_pass(const Pass& pass) {
    if constexpr (S::shards_gradients) {
      timeline().time({StepEvent::Kind::waiting}, [&] {
        if constexpr (S::shards_values) stores_->lockstep.end_pass();
        stores_->gradients.end_pass();
        site_.backend->await_all();
      });
    } else if (!pass.is_last) {
      stores_->gradients.hold();
    }
  }

  Site site_;
  Stores<S>* stores_;
  Readiness readiness_;
};

}  // namespace ddp::detail
