#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/device/backend.hpp"
#include "ddp/error.hpp"
#include "ddp/step/backward.hpp"
#include "ddp/step/forward.hpp"
#include "ddp/step/loss.hpp"
#include "ddp/step/pipeline/messages.hpp"
#include "ddp/step/stage_pass.hpp"
#include "ddp/transport/mailbox.hpp"

namespace ddp::detail {

/// One micro-batch on one stage, from its forward pass to the last of its backward work.
///
/// A pass follows its messages with an end mark, so that a missing or a surplus array is an error
/// and no wait. Each message of a backward pass carries the micro-batch's loss.
class PipelinePass final : private StagePort, private ReadyListener {
 public:
  /// What the passes of one step share.
  struct Shared {
    Mailbox* mailbox = nullptr;
    Backend* backend = nullptr;
    int ranks = 1;
    bool puts_off_work = false;
    /// The passes whose end marks have yet to be taken, each with its direction.
    std::deque<std::pair<Position, Traffic>> unchecked{};
  };
  using StagePort::Position;

  PipelinePass(Shared& shared, const Position& position) : shared_{&shared}, position_{position} {}
  PipelinePass(const PipelinePass&) = delete;
  PipelinePass& operator=(const PipelinePass&) = delete;
  ~PipelinePass() = default;  // NOLINT(*-virtual-class-destructor): it is final.

  /// Waits until the neighbouring stage has sent something for the pass in this direction.
  void await(Traffic traffic) {
    traffic_ = traffic;
    if (!has_stage(source())) return;
    const Envelope first =
        shared_->mailbox->peek(source() % shared_->ranks, tag_for(position_.stage));
    if (traffic == Traffic::gradients) loss_ = {first.numbers[0], first.numbers[1]};
  }

  /// `gatherer` is null except under `Zero3`. An evaluation has no `outer` closure.
  void run_forward(ForwardFunction forward, const Backward* outer, ValueGatherer* gatherer) {
    // NOLINTBEGIN(*-owning-memory, modernize-make-unique): the constructors are private.
    backward_.reset(new Backward{*this, outer != nullptr ? outer->gatherer_ : gatherer,
                                 outer != nullptr ? outer->loss_scale_ : 1, this});
    forward_.reset(
        new Forward{*this, *backward_, outer == nullptr, shared_->backend->space().gpu()});
    // NOLINTEND(*-owning-memory, modernize-make-unique)
    function_ = forward(*forward_);
    forward_->has_ended_ = true;
    loss_ = forward_->loss_;
    end_pass();
  }

  /// Runs the backward function inside one of the reducer's closures. An evaluation has none.
  void run_backward(Backward* outer) {
    outer_ = outer;
    if (outer != nullptr) {
      function_(*backward_);
      // Only the last stage has to scale its gradient.
      outer->is_scale_read_ = backward_->is_scale_read_ || !is_last();
    }
    end_pass();
  }

  /// Runs what the backward function has put off.
  void run_weights(Backward& outer) {
    outer_ = &outer;
    outer.is_scale_read_ = true;
    is_in_weights_ = true;
    for (std::function<void()>& work : std::exchange(deferred_, {})) std::exchange(work, {})();
  }

  [[nodiscard]] bool is_last() const { return position_.stage + 1 == position_.stages; }
  /// Returns the micro-batch's loss, which a stage other than the last knows only after `await`.
  [[nodiscard]] const Loss& loss() const { return loss_; }

  /// Throws if a pass has left an array that was sent to it. Unless it `waits`, it stops at the
  /// first pass whose sender has not ended yet.
  static void require_all_received(Shared& shared, bool waits) {
    for (; !shared.unchecked.empty(); shared.unchecked.pop_front()) {
      const auto [position, traffic] = shared.unchecked.front();
      PipelinePass pass{shared, position};
      pass.traffic_ = traffic;
      if (!waits && !shared.mailbox->has(pass.tag_for(position.stage))) return;
      const Envelope next = pass.take().envelope;
      if (!next.is_end) {
        throw_error(pass.where(), ", stage ", pass.source(), " sent ",
                    describe(next.type, next.shape), ", which stage ", position.stage,
                    " did not receive");
      }
    }
  }

 private:
  [[nodiscard]] const Position& position() const override { return position_; }
  [[nodiscard]] bool puts_off_work() const override {
    return shared_->puts_off_work && !is_in_weights_;
  }
  void defer(std::function<void()> work) override { deferred_.push_back(std::move(work)); }

  /// An announcement waits behind the work that has been put off, which may write the gradient.
  void mark_ready(const TensorRef& gradient, bool is_used) override {
    if (deferred_.empty()) return outer_->announce_ref(gradient, is_used);
    deferred_.emplace_back([this, gradient, is_used] { outer_->announce_ref(gradient, is_used); });
  }

  void send(const StageArray& array) override {
    require_neighbour(target(), "send");
    const std::span<const std::byte> bytes = bytes_in(array);
    shared_->mailbox->send(
        target() % shared_->ranks,
        {tag_for(target()), array.type, array.shape, array.order, false, {loss_.sum, loss_.count}},
        [&](std::byte* to) { copy(array, bytes, to); });
  }

  void receive(const StageArray& array) override {
    require_neighbour(source(), "receive");
    const Mailbox::Message message = take();
    const Envelope& sent = message.envelope;
    const auto refuse = [&](const std::string& instead) {
      throw_error(where(), ", stage ", position_.stage, " receives ",
                  describe(array.type, array.shape), ", but stage ", source(), " sent ", instead);
    };
    if (sent.is_end) refuse("nothing more");
    const bool are_shaped = !is_flat(sent.shape) && !is_flat(array.shape);
    if (sent.type != array.type || sent.shape.size() != array.shape.size() ||
        (are_shaped && sent.shape != array.shape))
      refuse(describe(sent.type, sent.shape));
    if (are_shaped && sent.order != array.order) refuse("that in another storage order");
    copy(array, {message.data.get(), bytes_in(array).size()}, array.data);
  }

  [[nodiscard]] int direction() const { return traffic_ == Traffic::activations ? 1 : -1; }
  [[nodiscard]] int source() const { return position_.stage - direction(); }
  [[nodiscard]] int target() const { return position_.stage + direction(); }
  [[nodiscard]] bool has_stage(int stage) const { return stage >= 0 && stage < position_.stages; }
  [[nodiscard]] Envelope::Tag tag_for(int stage) const {
    return tag_of(traffic_, stage, position_.micro_batch);
  }
  Mailbox::Message take() {
    return shared_->mailbox->take(source() % shared_->ranks, tag_for(position_.stage));
  }

  [[nodiscard]] std::string where() const {
    return concat("in the ", direction() > 0 ? "forward" : "backward", " pass of micro-batch ",
                  position_.micro_batch);
  }
  static std::string describe(DataType type, const Shape& shape) {
    return concat(type, " ", text_of(shape.extents()));
  }
  static bool is_flat(const Shape& shape) {
    const std::span<const std::int64_t> extents = shape.extents();
    return shape.size() == 0 ||
           std::count(extents.begin(), extents.end(), 1) + 1 >= std::ssize(extents);
  }

  void require_neighbour(int stage, const char* call) const {
    if (is_in_weights_) throw_error("the work that is given to later() cannot call ", call, "()");
    if (has_stage(stage)) return;
    throw_error(where(), ", stage ", position_.stage, " called ", call, "(), but it is the ",
                stage < 0 ? "first" : "last", " stage; ask is_first() and is_last()");
  }

  static std::span<const std::byte> bytes_in(const StageArray& array) {
    if (array.data == nullptr && array.shape.size() > 0)
      throw_error("send() or receive() was given storage that is null");
    return {array.data, array.type.size_of(array.shape.size())};
  }

  void copy(const StageArray& array, std::span<const std::byte> from, void* to) const {
    Backend& backend = *shared_->backend;
    if (from.empty()) return;
    const int gpu = backend.gpu_of(array.data, array.is_on_gpu);
    if (gpu == MemorySpace::host) return copy_bytes(from, to);
    if (gpu != backend.space().gpu())
      throw_error("send() or receive() was given memory on a GPU that is not the trainer's");
    if (array.stream) backend.compute_on(array.stream->handle, [] {});
    backend.copy_now(from, to);
  }

  void end_pass() {
    if (has_stage(source())) shared_->unchecked.emplace_back(position_, traffic_);
    require_all_received(*shared_, /*waits=*/false);
    if (!has_stage(target())) return;
    shared_->mailbox->send(
        target() % shared_->ranks,
        {.tag = tag_for(target()), .is_end = true, .numbers = {loss_.sum, loss_.count}},
        [](std::byte* /*to*/) {});
  }

  Shared* shared_;
  Position position_;
  Traffic traffic_ = Traffic::activations;
  Loss loss_;
  bool is_in_weights_ = false;
  Backward* outer_ = nullptr;  // It belongs to the reducer's running closure.
  // Each of these may refer to those before it.
  std::unique_ptr<Backward> backward_;
  std::unique_ptr<Forward> forward_;
  BackwardFunction function_;
  std::vector<std::function<void()>> deferred_;
};

}  // namespace ddp::detail
