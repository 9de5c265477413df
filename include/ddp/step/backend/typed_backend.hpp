#pragma once

#include <concepts>
#include <cstddef>
#include <deque>
#include <limits>
#include <span>
#include <type_traits>
#include <utility>

#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/function_ref.hpp"
#include "ddp/device/concept.hpp"
#include "ddp/device/context.hpp"
#include "ddp/device/decision.hpp"
#include "ddp/device/fixed_point.hpp"
#include "ddp/device/memory.hpp"
#include "ddp/device/rule.hpp"
#include "ddp/device/segment.hpp"
#include "ddp/half.hpp"
#include "ddp/policy/communicator/channel.hpp"
#include "ddp/policy/communicator/concept.hpp"
#include "ddp/policy/observer/step_event.hpp"
#include "ddp/policy/optimizer/concept.hpp"
#include "ddp/policy/stream.hpp"
#include "ddp/step/backend/backend.hpp"
#include "ddp/step/backend/timeline.hpp"
#include "ddp/step/step_report.hpp"
#include "ddp/world/call_log.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

/// Turns the types that a `Backend` is given back into static ones. A precision has at most two:
/// `Short`, and the `Long` that it is computed in. Only a `Fixed` wire gets the kernels for that.
template <Communicator C, class Rule, class Value, class Wire, bool IsSharded>
class TypedBackend final : public Backend {
 public:
  /// If it fails on one rank, it throws on all.
  static TypedBackend make(Supervisor& supervisor, C& communicator, Stream compute) {
    return supervisor.guard([&] { return TypedBackend{supervisor, communicator, compute}; });
  }

  [[nodiscard]] MemorySpace space() const override { return device_.space(); }
  [[nodiscard]] int gpu_of(const void* address, bool is_on_gpu) const override {
    return device_.gpu_of(address, is_on_gpu);
  }
  Memory allocate_shared(std::size_t bytes) override { return channel_.allocate(bytes); }
  Memory allocate_readable(std::size_t bytes) override { return device_.allocate_readable(bytes); }
  Timeline& timeline() override { return timeline_; }
  void prepare(const Workload& workload) override { device_.prepare(workload); }

  Ticket start(const Exchange& exchange) override {
    if (started_ == tasks_.size()) tasks_.push_back({this});
    Task& task = tasks_[started_];
    task.exchange = exchange;
    device_.communicate(task);
    // Without overlap a task runs only when it is awaited, and not every rank awaits every gather.
    if (!may_overlap_ && exchange.kind == Exchange::Kind::all_gather) device_.await_task(started_);
    return started_++;
  }

  void await(Ticket ticket) override { device_.await_task(ticket); }

  void await_all() override {
    started_ = 0;
    device_.await_communication();
  }

  void abandon() override {
    started_ = 0;
    channel_.abort();
    device_.abandon_communication();
  }

  [[nodiscard]] Stream compute_stream() const override { return compute_; }

  void compute_on(CUstream_st* stream, FunctionRef<void()> task) override {
    device_.compute_on(stream, task);
  }

  void seal() override {
    finish();
    device_.seal();
    is_sealed_ = true;
  }

  Decision finish() override {
    const Decision decision = device_.finish();
    if (!std::exchange(is_sealed_, false)) channel_.throw_if_failed();
    return decision;
  }

  Decision await_decision() override {
    const bool was_sealed = is_sealed_;
    const Decision decision = finish();
    if (was_sealed) device_.seal();
    is_sealed_ = was_sealed;
    return decision;
  }

  void zero(const Segments& segments, DataType type) override {
    is<Long>(type) ? device_.template zero<Long>(segments) : device_.template zero<Short>(segments);
  }

  void move(const Segments& segments, DataType to, DataType from, Store how) override {
    if constexpr (is_fixed && IsSharded) {
      if (is<Fixed>(to)) return move_integers(segments, how);
    }
    if constexpr (Narrow<Value>) {
      if (how == Store::reconcile)
        return device_.template move<Long, Value, Store::reconcile>(segments);
    }
    is<Long>(from) ? move_from<Long>(segments, to, how) : move_from<Short>(segments, to, how);
  }

  void copy(const Segments& segments) override {
    device_.template move<std::uint8_t, std::uint8_t, Store::assign>(segments);
  }

  void fingerprint(FingerprintJob job, DataType type) override {
    if (type.bytes == 2) {
      job.exponent = is<bfloat16>(type) ? float_infinity >> 16U : 0x7c00;
      device_.template fingerprint<std::uint16_t>(job);
    } else if (type.bytes == 4) {
      job.exponent = float_infinity;
      device_.template fingerprint<std::uint32_t>(job);
    } else {
      job.exponent = double_exponent_bits;
      device_.template fingerprint<std::uint64_t>(job);
    }
  }

  void measure(const Segments& segments, DataType type, double* sum, Store how) override {
    if constexpr (!is_fixed) {
      is<Wire>(type) ? device_.template measure<Wire>(segments, sum, how)
                     : device_.template measure<MixedWire>(segments, sum, how);
    }
  }

  void encode(const Segments& segments, DataType from, Store how,
              const Encoding& encoding) override {
    if constexpr (is_fixed) {
      is<Long>(from) ? encode_from<Long>(segments, how, encoding)
                     : encode_from<Short>(segments, how, encoding);
    }
  }

  void measure_exactly(const Segments& segments, ExactSum* exact_sum) override {
    if constexpr (is_fixed) device_.measure_exactly(segments, exact_sum);
  }

  void close(ExactSum* exact_sum, double* sum) override {
    if constexpr (is_fixed) device_.close(exact_sum, sum);
  }

  void decide(const double* sum, double count, double max_norm,
              const CoefficientTable& coefficients) override {
    device_.decide(sum, {count, max_norm, std::numeric_limits<Long>::max()});
    device_.template set_coefficients<Long>(coefficients);
  }

  void update(const UpdateJob& job, DataType value) override {
    using Target = std::conditional_t<std::same_as<Rule, MeanGradientRule>, Long, Value>;
    is<Value>(value) ? device_.template update<Rule, Target, Wire>(job)
                     : device_.template update<Rule, Long, MixedWire>(job);
  }

  void set_loss_scale(float loss_scale) override { loss_scale_ = loss_scale; }
  void end_step(const StepReport& report) override { channel_.after_step(report); }
  void begin_next_layout() override { ++layout_; }

  void all_reduce_now(std::span<float> data) override {
    const auto task = [&] { as_task([&] { channel_.all_reduce(data); }); };
    device_.communicate(task);
    await_all();
    finish();
  }

 private:
  static constexpr bool is_fixed = std::same_as<Wire, Fixed>;

  using Long = Wide<Value>;
  using Short = std::conditional_t<Narrow<Value> || is_fixed, Value, Wire>;
  /// Of the `float` tensors among 16-bit ones, if there can be any.
  using MixedWire = std::conditional_t<Narrow<Value> && !is_fixed, Long, Wire>;

  struct Task {
    TypedBackend* backend = nullptr;
    Exchange exchange{};

    void operator()() const {
      backend->as_task([&] { backend->communicate(exchange); });
    }
  };

  TypedBackend(Supervisor& supervisor, C& communicator, Stream compute)
      : supervisor_{&supervisor},
        compute_{compute},
        may_overlap_{Channel<C>::may_overlap(communicator)},
        device_{DeviceContext{&supervisor, compute.handle, may_overlap_}},
        channel_{communicator, device_} {}

  /// A failure in the communication lane must reach the peers without waiting for the closure.
  void as_task(FunctionRef<void()> work) {
    const UnloggedCalls part_of_the_trainers_call;
    supervisor_->guard(work);
  }

  template <class T>
  static bool is(DataType type) {
    return type == data_type_of<T>();
  }

  template <class From>
  void move_from(const Segments& segments, DataType to, Store how) {
    if constexpr (IsSharded || Narrow<Value>) {
      if (how == Store::add) return device_.template move<Long, From, Store::add>(segments);
    }
    is<Long>(to) ? device_.template move<Long, From, Store::assign>(segments)
                 : device_.template move<Short, From, Store::assign>(segments);
  }

  /// Without sign, since what stands for a fault may wrap around.
  void move_integers(const Segments& segments, Store how) {
    using Word = std::make_unsigned_t<Fixed>;
    how == Store::add ? device_.template move<Word, Word, Store::add>(segments)
                      : device_.template move<Word, Word, Store::assign>(segments);
  }

  template <class From>
  void encode_from(const Segments& segments, Store how, const Encoding& encoding) {
    how == Store::add ? device_.template encode<From, Store::add>(segments, encoding)
                      : device_.template encode<From, Store::assign>(segments, encoding);
  }

  template <class T>
  void reduce(const Exchange& exchange) {
    channel_.template reduce<IsSharded>(GradientBucket<T>{
        exchange.bucket, view_as<T>(exchange.data), {}, layout_, loss_scale_, exchange.names});
  }

  void communicate(const Exchange& exchange) {
    using Kind = Exchange::Kind;
    StepEvent event{.bucket = exchange.bucket, .bytes = std::ssize(exchange.data)};
    if (exchange.kind == Kind::reduce) {
      event.kind = StepEvent::Kind::reduce;
      timeline_.time(event, [&] {
        is<Wire>(exchange.type) ? reduce<Wire>(exchange) : reduce<MixedWire>(exchange);
      });
    } else if (exchange.kind == Kind::broadcast) {
      channel_.broadcast(exchange.data, 0);
    } else if (exchange.kind == Kind::sum) {
      if constexpr (IsSharded || is_fixed)
        channel_.all_reduce(view_as<std::conditional_t<is_fixed, Fixed, double>>(exchange.data));
    } else if constexpr (IsSharded) {
      event.kind = StepEvent::Kind::gather;
      timeline_.time(event, [&] { channel_.all_gather(exchange.data, supervisor_->size()); });
    }
  }

  Supervisor* supervisor_;
  Stream compute_;
  bool may_overlap_;
  std::deque<Task> tasks_;
  std::size_t started_ = 0;
  bool is_sealed_ = false;
  int layout_ = 0;
  float loss_scale_ = 1;
  DriverOf<C> device_;
  Channel<C> channel_;
  Timeline timeline_{device_.stamps()};
};

}  // namespace ddp::detail
