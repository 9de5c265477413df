#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/checkpoint/errand.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/checkpoint/format/tensor_file.hpp"
#include "ddp/checkpoint/format/weight_files.hpp"
#include "ddp/checkpoint/import_mapping.hpp"
#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/checkpoint/state/runs.hpp"
#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/checkpoint/state/state_dict.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/half.hpp"
#include "ddp/model/shape.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

inline bool is_convertible(DataType type) {
  return type == data_type_of<bfloat16>() ||
         (type.kind == DataType::Kind::floating_point && type.bytes <= sizeof(double));
}

/// Requires types that are convertible. `bfloat16` has the range of `float`.
constexpr bool may_overflow(DataType from, DataType to) {
  return from != to && (to == data_type_of<float16>() || from == data_type_of<double>());
}

/// Calls `use` with a value of a type that `is_convertible`.
void with_float_type(DataType type, const auto& use) {
  if (type == data_type_of<double>()) return use(double{});
  if (type == data_type_of<float>()) return use(float{});
  type == data_type_of<bfloat16>() ? use(bfloat16{}) : use(float16{});
}

/// One import of weights, which checks everything before it writes anything.
class Import {
 public:
  /// `is_compared` says whether other ranks read it too, and so need `describe`.
  Import(const std::string& path, ImportOptions options, bool is_compared)
      : files_{path}, mapping_{files_, std::move(options)}, is_compared_{is_compared} {}

  void check(const Entry& entry) {
    const std::vector<const Source*> sources = sources_of(entry);
    for (const Source* source : sources) {
      require_fit(*source, entry);
      if (source != sources.front()) require_equal(*sources.front(), *source, entry);
    }
    if (sources.empty()) return;
    require_in_range(*sources.front(), entry);
    if (is_compared_) take_fingerprint(*sources.front(), entry);
  }

  /// After all entries have been checked.
  [[nodiscard]] ImportReport report() const { return mapping_.report(); }

  /// After all entries have been checked. Ranks that differ in it would get different values.
  [[nodiscard]] const std::string& describe() const { return fingerprints_; }

  void fill(const Entry& entry) {
    const std::vector<const Source*> sources = sources_of(entry);
    if (sources.empty()) return;
    const Source& source = *sources.front();
    mover_.put_into(source.is_transposed ? transposed(entry, source) : entry,
                    [&](std::int64_t offset, std::span<std::byte> run) {
                      read(source, entry.type, offset, run);
                    });
  }

 private:
  using Source = ImportMapping::Source;

  /// A tied tensor may be there under any of its names.
  std::vector<const Source*> sources_of(const Entry& entry) {
    std::vector<std::string_view> names{entry.name};
    names.insert(names.end(), entry.aliases.begin(), entry.aliases.end());
    return mapping_.sources_of(names);
  }

  /// Fills `run` with the source's elements as `type`. `offset` counts bytes of that type.
  void read(const Source& source, DataType type, std::int64_t offset, std::span<std::byte> run) {
    const DataType stored = type_named(source.stored->dtype).value_or(DataType{});
    if (stored == type || !is_convertible(stored))
      return source.file->read(*source.stored, offset, run);
    scratch_.resize(run.size() / type.bytes * stored.bytes);
    source.file->read(*source.stored, offset / type.bytes * stored.bytes, scratch_);
    with_float_type(stored, [&]<class From>(From) {
      with_float_type(type, [&]<class To>(To) { convert<From, To>(source, run); });
    });
  }

  template <class From, class To>
  void convert(const Source& source, std::span<std::byte> run) const {
    for (std::size_t i = 0; i < run.size() / sizeof(To); ++i) {
      const auto stored = static_cast<Wide<From>>(read_as<From>(scratch_, i));
      const auto number = static_cast<To>(static_cast<Wide<To>>(stored));
      if (may_overflow(data_type_of<From>(), data_type_of<To>()) &&
          !is_finite(static_cast<Wide<To>>(number)) && is_finite(stored)) {
        throw_error(Quoted{source.stored->name}, " holds ", stored, ", which is too large for ",
                    data_type_of<To>());
      }
      copy_bytes(bytes_of(number), &run[i * sizeof(To)]);
    }
  }

  /// The entry's memory, seen as the file's matrix. A transposition only swaps the storage order.
  static Entry transposed(Entry entry, const Source& source) {
    entry.shape = Shape::of(source.stored->shape);
    entry.order = entry.order == Order::column_major ? Order::row_major : Order::column_major;
    return entry;
  }

  /// A conversion throws for a number that is too large.
  void require_in_range(const Source& source, const Entry& entry) {
    if (!may_overflow(type_named(source.stored->dtype).value_or(DataType{}), entry.type)) return;
    const auto bytes = static_cast<std::int64_t>(entry.type.size_of(entry.shape.size()));
    std::vector<std::byte> run;
    for (std::int64_t offset = 0; offset < bytes; offset += chunk_bytes) {
      run.resize(static_cast<std::size_t>(std::min(chunk_bytes, bytes - offset)));
      read(source, entry.type, offset, run);
    }
  }

  void take_fingerprint(const Source& source, const Entry& entry) {
    const StoredTensor& stored = *source.stored;
    fingerprints_ +=
        concat(Quoted{stored.name}, " with the checksum ",
               source.file->crc_share_of(stored, 0, stored.bytes, scratch_),
               source.is_transposed ? ", transposed," : "", " for ", Quoted{entry.name}, "\n");
  }

  static void require_fit(const Source& source, const Entry& entry) {
    StoredTensor stored = *source.stored;
    if (source.is_transposed) {
      if (stored.shape.size() != 2 || entry.order == Order::channels_last)
        throw_error("only a matrix can be transposed, and ", Quoted{stored.name}, " is none");
      std::swap(stored.shape.front(), stored.shape.back());
    }
    if (fits(stored, entry)) return;
    throw_error(Quoted{stored.name}, " is ", stored.describe_form(),
                source.is_transposed ? " when transposed, but " : " there, but ",
                entry.as_stored().describe_form(), " in the model");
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

  /// Two copies of a tied tensor must agree, or one of them would be dropped.
  void require_equal(const Source& first, const Source& second, const Entry& entry) {
    const auto bytes = static_cast<std::int64_t>(entry.type.size_of(entry.shape.size()));
    std::vector<std::byte> ours;
    std::vector<std::byte> theirs;
    for (std::int64_t offset = 0; offset < bytes; offset += chunk_bytes) {
      ours.resize(static_cast<std::size_t>(std::min(chunk_bytes, bytes - offset)));
      theirs.resize(ours.size());
      read(first, entry.type, offset, ours);
      read(second, entry.type, offset, theirs);
      if (ours == theirs && first.is_transposed == second.is_transposed) continue;
      throw_error(Quoted{first.stored->name}, " and ", Quoted{second.stored->name},
                  " differ there, but are tied in the model; untie them, or skip one");
    }
  }

  WeightFiles files_;
  ImportMapping mapping_;
  bool is_compared_;
  std::string fingerprints_;
  RunMover mover_;
  std::vector<std::byte> scratch_;
};

/// Collective.
inline ImportReport import_state(StateDict state, const std::string& path,
                                 const ImportOptions& options) {
  state.is_for_weights = true;
  const Errand errand{state, "import_weights", "import", path};
  std::unique_ptr<Import> source;
  ImportReport report;
  errand.together([&] {
    source = std::make_unique<Import>(path, options, state.world->size() > 1);
    state.walk(Walk::Purpose::check, [&](const Entry& entry) { source->check(entry); });
    report = source->report();
  });
  errand.require_same(source->describe());
  state.rewrite([&](const Entry& entry) { source->fill(entry); });
  errand.settle({});
  return report;
}

}  // namespace ddp::detail
