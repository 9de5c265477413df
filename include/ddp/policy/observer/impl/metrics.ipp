#pragma once

#include <unistd.h>

#include <array>
#include <bit>
#include <chrono>
#include <concepts>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/detail/clock.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/json.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/utf8.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/json_lines.hpp"
#include "ddp/policy/observer/output_file.hpp"
#include "ddp/policy/observer/tensorboard.hpp"

namespace ddp {
namespace detail {

struct Metric {
  std::string name;
  double value = 0;
};

inline MetricsOptions checked(MetricsOptions options) {
  require_at_least(1, options.every_steps, "metrics", "every_steps");
  return options;
}

/// Returns the metrics that are written for a step. The times are this rank's.
inline std::vector<Metric> metrics_of(const FinishedStep& step, const MetricsOptions& options) {
  std::vector<Metric> metrics{{"loss", step.report.loss},
                              {"count", step.report.count},
                              {"grad_norm", step.report.grad_norm},
                              {"lr", step.report.lr},
                              {"loss_scale", step.report.loss_scale},
                              {"seconds/step", step.times.total().count()},
                              {"seconds/outside", step.times.outside.count()},
                              {"seconds/compute", step.times.compute.count()},
                              {"seconds/waiting", step.times.waiting.count()},
                              {"seconds/update", step.times.update.count()}};
  for (const TensorNorm& tensor : step.gradient_norms) {
    if (options.gradient_norms) metrics.push_back({concat("grad_norm/", tensor.name), tensor.norm});
  }
  return metrics;
}

inline std::string json_member(const Metric& metric) {
  return concat(",", JsonString{as_utf8(metric.name)}, ":", JsonNumber{metric.value});
}

template <std::unsigned_integral Word>
std::string little_endian(Word word) {
  std::string bytes;
  for (std::size_t i = 0; i < sizeof word; ++i) bytes += static_cast<char>(word >> (8 * i) & 0xffU);
  return bytes;
}

/// Writes a protocol buffer, one field at a time.
class ProtoMessage {
 public:
  ProtoMessage& integer(unsigned field, std::int64_t value) {
    return key(field, 0).varint(static_cast<std::uint64_t>(value));
  }
  ProtoMessage& float64(unsigned field, double value) {
    return key(field, 1).raw(little_endian(std::bit_cast<std::uint64_t>(value)));
  }
  ProtoMessage& text(unsigned field, std::string_view value) {
    return key(field, 2).varint(value.size()).raw(value);
  }
  ProtoMessage& message(unsigned field, const ProtoMessage& value) {
    return text(field, value.bytes_);
  }
  ProtoMessage& float32(unsigned field, float value) {
    return key(field, 5).raw(little_endian(std::bit_cast<std::uint32_t>(value)));
  }

  /// Returns a TFRecord, which holds the length and the bytes, each followed by a checksum.
  [[nodiscard]] std::string as_record() const {
    const std::string length = little_endian(std::uint64_t{bytes_.size()});
    return length + masked_crc(length) + bytes_ + masked_crc(bytes_);
  }

 private:
  static std::string masked_crc(std::string_view bytes) {
    return little_endian(std::rotr(crc32c(bytes), 15) + 0xa282'ead8U);
  }

  ProtoMessage& key(unsigned field, unsigned wire_type) { return varint(field << 3U | wire_type); }

  ProtoMessage& varint(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7U) bytes_ += static_cast<char>((value & 0x7fU) | 0x80U);
    bytes_ += static_cast<char>(value);
    return *this;
  }

  ProtoMessage& raw(std::string_view bytes) {
    bytes_ += bytes;
    return *this;
  }

  std::string bytes_;
};

inline double unix_time() {
  return Seconds{std::chrono::system_clock::now().time_since_epoch()}.count();
}

/// Makes the records of TensorBoard's files: `Event` messages of its event.proto and summary.proto.
struct EventRecords {
  std::int64_t step = 0;
  double wall_time = unix_time();

  /// Returns the record with which a file starts.
  [[nodiscard]] std::string version() const {
    return event().text(event_file_version, "brain.Event:2").as_record();
  }

  /// Returns a record that makes a reader drop what earlier files hold from this step on.
  [[nodiscard]] std::string restart() const {
    return event()
        .message(event_session_log, ProtoMessage{}.integer(log_status, status_start))
        .as_record();
  }

  [[nodiscard]] std::string scalars(std::span<const Metric> metrics) const {
    ProtoMessage summary;
    for (const Metric& metric : metrics) {
      summary.message(summary_value, ProtoMessage{}
                                         .text(value_tag, as_utf8(metric.name))
                                         .float32(value_simple, static_cast<float>(metric.value)));
    }
    return event().message(event_summary, summary).as_record();
  }

 private:
  static constexpr unsigned event_wall_time = 1;
  static constexpr unsigned event_step = 2;
  static constexpr unsigned event_file_version = 3;
  static constexpr unsigned event_summary = 5;
  static constexpr unsigned event_session_log = 7;
  static constexpr unsigned log_status = 1;
  static constexpr unsigned status_start = 1;
  static constexpr unsigned summary_value = 1;
  static constexpr unsigned value_tag = 1;
  static constexpr unsigned value_simple = 2;

  [[nodiscard]] ProtoMessage event() const {
    return ProtoMessage{}.float64(event_wall_time, wall_time).integer(event_step, step);
  }
};

}  // namespace detail

DDP_DECL JsonLines::JsonLines(const World& world, const std::string& file,
                              const MetricsOptions& options)
    : options_{detail::checked(options)} {
  if (world.rank() != 0) return;
  file_ = detail::open_output(file, detail::OutputFile::Mode::append, "{");
  // A run that was killed may have left half a line.
  if (file_->size() > 0 && detail::File::for_reading(file).read_text(file_->size() - 1, 1) != "\n")
    file_->add("\n");
}

DDP_DECL void JsonLines::after_step(const FinishedStep& step) {
  if (!file_ || step.steps % options_.every_steps != 0) return;
  std::string line = detail::concat(R"({"step":)", step.steps, R"(,"updated":)",
                                    step.report.updated ? "true" : "false");
  for (const detail::Metric& metric : detail::metrics_of(step, options_))
    line += detail::json_member(metric);
  file_->add(line + "}\n");
}

DDP_DECL void JsonLines::log(Count step, std::string_view name, double value) {
  if (name == "step") detail::throw_error("a metric cannot be named 'step'");
  if (file_)
    file_->add(detail::concat(R"({"step":)", step, detail::json_member({std::string{name}, value}),
                              "}\n"));
}

DDP_DECL TensorBoard::TensorBoard(const World& world, const std::string& directory,
                                  const MetricsOptions& options)
    : options_{detail::checked(options)} {
  if (world.rank() != 0) return;
  detail::require_path(directory);
  // TensorBoard reads a directory's files in the order of their names.
  const std::string name = detail::concat(
      "events.out.tfevents.", detail::Decimals{detail::unix_time(), 6}, ".", ::getpid());
  file_ = detail::open_output(detail::path_in(directory, name), detail::OutputFile::Mode::truncate);
  file_->add(detail::EventRecords{0}.version());
}

DDP_DECL void TensorBoard::after_step(const FinishedStep& step) {
  if (!file_ || !step.report.updated) return;
  // A resumed run repeats the steps that followed its checkpoint. A new run writes the mark too,
  // since one of TensorBoard's readers ignores the first one.
  if (!std::exchange(has_begun_, true)) file_->add(detail::EventRecords{step.steps}.restart());
  if (step.steps % options_.every_steps == 0)
    file_->add(detail::EventRecords{step.steps}.scalars(detail::metrics_of(step, options_)));
}

DDP_DECL void TensorBoard::log(Count step, std::string_view name, double value) {
  if (file_)
    file_->add(
        detail::EventRecords{step}.scalars(std::array{detail::Metric{std::string{name}, value}}));
}

}  // namespace ddp
