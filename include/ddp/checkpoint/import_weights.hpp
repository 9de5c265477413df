#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ddp/checkpoint/errand.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/checkpoint/format/tensor_file.hpp"
#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/checkpoint/state/job_state.hpp"
#include "ddp/checkpoint/state/runs.hpp"
#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/half.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp {

struct ImportOptions {
  /// Only the file's tensors whose names start with this count, and without it.
  std::string prefix{};
  /// Whether the model may have tensors that the file lacks. They keep their values.
  bool allow_missing = false;
  /// Whether the file may have tensors that the model lacks.
  bool allow_unused = false;
};

/// The names, as in the file, of what the options let pass.
struct ImportReport {
  std::vector<std::string> missing;
  std::vector<std::string> unused;
};

namespace detail {

inline bool is_convertible(DataType type) {
  return type == data_type_of<bfloat16>() ||
         (type.kind == DataType::Kind::floating_point && type.bytes <= sizeof(double));
}

/// Calls `use` with a value of a type that `is_convertible`.
void with_float_type(DataType type, const auto& use) {
  if (type == data_type_of<double>()) return use(double{});
  if (type == data_type_of<float>()) return use(float{});
  type == data_type_of<bfloat16>() ? use(bfloat16{}) : use(float16{});
}

/// One import of a file of weights, which checks everything before it writes anything.
class Import {
 public:
  /// `is_compared` says whether other ranks read it too, and so need `describe`.
  Import(const std::string& path, ImportOptions options, bool is_compared)
      : file_{path},
        options_{std::move(options)},
        is_compared_{is_compared},
        is_used_(file_.table().tensors().size()) {}

  void check(const Entry& entry) {
    if (const StoredTensor* stored = match(entry)) {
      if (is_compared_) take_fingerprint(*stored, entry.spread);
      return;
    }
    const std::string name = options_.prefix + entry.name;
    if (!options_.allow_missing) throw_error("it has no tensor ", Quoted{name});
    missing_.insert(name);
  }

  /// After all entries have been checked.
  [[nodiscard]] ImportReport report() const {
    ImportReport report{{missing_.begin(), missing_.end()}, {}};
    for (std::size_t i = 0; const StoredTensor& tensor : file_.table().tensors()) {
      if (is_used_[i++] || !tensor.name.starts_with(options_.prefix)) continue;
      if (!options_.allow_unused)
        throw_error("it has the tensor ", Quoted{tensor.name},
                    ", which the model lacks; see the option 'allow_unused'");
      report.unused.push_back(tensor.name);
    }
    return report;
  }

  /// After all entries have been checked. Ranks that differ in it would get different values.
  [[nodiscard]] std::string describe() const {
    return concat("the prefix ", Quoted{options_.prefix}, "\n", fingerprints_);
  }

  void fill(const Entry& entry) {
    const StoredTensor* stored = match(entry);
    if (stored == nullptr) return;
    const DataType source = type_named(stored->dtype).value_or(DataType{});
    mover_.put_into(entry, [&](std::int64_t offset, std::span<std::byte> run) {
      if (source == entry.type || !is_convertible(source)) return file_.read(*stored, offset, run);
      scratch_.resize(run.size() / entry.type.bytes * source.bytes);
      file_.read(*stored, offset / entry.type.bytes * source.bytes, scratch_);
      with_float_type(source, [&]<class From>(From) {
        with_float_type(entry.type, [&]<class To>(To) { convert<From, To>(run); });
      });
    });
  }

 private:
  /// Of a sharded tensor only the start is read, since no rank needs all of it.
  void take_fingerprint(const StoredTensor& stored, Spread spread) {
    const std::int64_t bytes =
        spread == Spread::sharded ? std::min(stored.bytes, chunk_bytes) : stored.bytes;
    fingerprints_ += concat(Quoted{stored.name}, " with the checksum ",
                            file_.crc_share_of(stored, 0, bytes, scratch_), "\n");
  }

  template <class From, class To>
  void convert(std::span<std::byte> run) const {
    for (std::size_t i = 0; i < run.size() / sizeof(To); ++i) {
      const auto number = static_cast<To>(
          static_cast<Wide<To>>(static_cast<Wide<From>>(read_as<From>(scratch_, i))));
      copy_bytes(bytes_of(number), &run[i * sizeof(To)]);
    }
  }

  /// A tied tensor may be there under any of its names.
  const StoredTensor* match(const Entry& entry) {
    const StoredTensor* found = nullptr;
    const auto look_for = [&](const std::string& name) {
      const std::optional<std::size_t> index = file_.table().find(options_.prefix + name);
      if (!index) return;
      is_used_[*index] = true;
      if (found == nullptr) found = &file_.table().tensors()[*index];
    };
    look_for(entry.name);
    for (const std::string& alias : entry.aliases) look_for(alias);
    if (found != nullptr && !fits(*found, entry)) {
      throw_error(Quoted{found->name}, " is ", found->describe_form(), " there, but ",
                  entry.as_stored().describe_form(), " in the model");
    }
    return found;
  }

  /// Extents of 1 do not count, and a flat array takes any shape of its size.
  static bool fits(const StoredTensor& stored, const Entry& entry) {
    const std::optional<DataType> type = type_named(stored.dtype);
    StoredTensor wanted = entry.as_stored();
    if (!type) return false;
    if (type != type_named(wanted.dtype) && !(is_convertible(*type) && is_convertible(entry.type)))
      return false;
    std::vector<std::int64_t> shape = stored.shape;
    std::erase(shape, 1);
    std::erase(wanted.shape, 1);
    const bool is_flat = entry.shape.extents().size() == 1 && wanted.shape.size() == 1;
    return shape == wanted.shape || (is_flat && stored.bytes / type->bytes == wanted.shape.front());
  }

  TensorFile file_;
  ImportOptions options_;
  bool is_compared_;
  std::string fingerprints_;
  std::vector<bool> is_used_;
  std::set<std::string> missing_;
  RunMover mover_;
  std::vector<std::byte> scratch_;
};

/// Collective.
inline ImportReport import_state(JobState state, const std::string& path,
                                 const ImportOptions& options) {
  state.is_for_weights = true;
  const Errand errand{state, "import_weights", "import", path};
  std::unique_ptr<Import> source;
  ImportReport report;
  errand.together([&] {
    require_path(path);
    source = std::make_unique<Import>(path, options, state.world->size() > 1);
    state.walk(Walk::Purpose::check, [&](const Entry& entry) { source->check(entry); });
    report = source->report();
  });
  errand.require_same(source->describe());
  state.rewrite([&](const Entry& entry) { source->fill(entry); });
  errand.settle({});
  return report;
}

}  // namespace detail

}  // namespace ddp
