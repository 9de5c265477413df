#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <utility>

#include "ddp/checkpoint/format/row_major_copier.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/checkpoint/format/weight_files.hpp"
#include "ddp/checkpoint/io/file_operation.hpp"
#include "ddp/checkpoint/weights.hpp"
#include "ddp/detail/bytes.hpp"
#include "ddp/detail/data_type.hpp"
#include "ddp/detail/name_pattern.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/half.hpp"

namespace ddp::detail {

/// Maps a file's tensors to the model's names, and records which are used, for `report`.
class ImportMapping {
 public:
  struct Source : WeightFiles::Located {
    bool is_transposed = false;
    bool is_used = false;
  };

  /// `files` must outlive it.
  ImportMapping(const WeightFiles& files, ImportOptions options) : options_{std::move(options)} {
    for (const auto& [from, to] : options_.rename) {
      if (std::count(from.begin(), from.end(), '*') != std::count(to.begin(), to.end(), '*'))
        throw_error("to rename ", Quoted{from}, " to ", Quoted{to}, ", both need equally many '*'");
    }
    std::vector<std::pair<std::string_view, WeightFiles::Located>> tensors;
    for (const auto& [name, located] : files.tensors()) {
      if (name.starts_with(options_.prefix))
        tensors.emplace_back(name.substr(options_.prefix.size()), located);
    }
    if (!tensors.empty()) example_ = tensors.front().first;
    for (const std::string& pattern : options_.skip) {
      const auto is_matched = [&](const auto& tensor) {
        return match_pattern(pattern, tensor.first).has_value();
      };
      if (std::any_of(tensors.begin(), tensors.end(), is_matched))
        matched_in_file_.insert(&pattern);
    }
    for (const auto& [name, located] : tensors) add(name, located);
    for (const auto& rule : options_.rename) require_matched("rename", rule.from);
    for (const auto& pattern : options_.transpose) require_matched("transpose", pattern);
  }

  ImportMapping(const ImportMapping&) = delete;
  ImportMapping& operator=(const ImportMapping&) = delete;
  ~ImportMapping() = default;

  /// Returns the sources of one of the model's tensors, which has several names if it is tied.
  std::vector<const Source*> sources_of(const std::vector<std::string_view>& names) {
    std::vector<const Source*> found;
    bool is_skipped = false;
    for (const std::string_view name : names) {
      is_skipped |= matches(options_.skip, name) || skipped_names_.contains(name);
      if (const auto source = sources_.find(name); source != sources_.end()) {
        source->second.is_used = true;
        found.push_back(&source->second);
      }
    }
    if (found.empty() && !is_skipped) missing_.insert(concat(options_.prefix, names.front()));
    return found;
  }

  /// Call it after asking for all of the model's tensors. Throws unless the options allow the rest.
  [[nodiscard]] ImportReport report() const {
    ImportReport report{{missing_.begin(), missing_.end()}, {}, skipped_};
    for (const auto& [name, source] : sources_) {
      if (!source.is_used) report.unused.push_back(source.stored->name);
    }
    const bool is_disjoint = report.unused.size() == sources_.size();
    if (!missing_.empty() && (!options_.allow_missing || is_disjoint)) {
      const std::string own_name = report.missing.front().substr(options_.prefix.size());
      throw_error("it has no tensor ",
                  options_.rename.empty() ? concat(Quoted{report.missing.front()})
                                          : concat("for the model's ", Quoted{own_name}),
                  is_disjoint ? ", nor any other of the model's" : "", hint(own_name, report));
    }
    if (is_disjoint && !options_.skip.empty())
      throw_error("the option 'skip' leaves nothing to import");
    if (!report.unused.empty() && !options_.allow_unused) {
      throw_error("it has the tensor ", Quoted{report.unused.front()},
                  ", which the model lacks; see the options 'skip' and 'allow_unused'");
    }
    for (const auto& pattern : options_.skip) require_matched("skip", pattern);
    return report;
  }

 private:
  void add(std::string_view name, const WeightFiles::Located& located) {
    std::optional<std::string> renamed;
    for (const auto& [from, to] : options_.rename) {
      const std::optional<Wildcards> wildcards = match(from, name);
      if (wildcards && !renamed) renamed = fill_pattern(to, *wildcards);
    }
    const std::string target = renamed.value_or(std::string{name});
    const bool is_transposed = matches(options_.transpose, name);
    bool is_skipped = false;
    for (const std::string& pattern : options_.skip)
      is_skipped |= match(pattern, matched_in_file_.contains(&pattern) ? name : target).has_value();
    if (is_skipped) {
      skipped_names_.insert(target);
      skipped_.push_back(located.stored->name);
      return;
    }
    const auto [place, is_new] = sources_.try_emplace(target, Source{located, is_transposed});
    if (!is_new) {
      throw_error("both ", Quoted{place->second.stored->name}, " and ",
                  Quoted{located.stored->name}, " would be the model's ", Quoted{target});
    }
  }

  /// `pattern` must be a string within `options_`, since its address records the match.
  std::optional<Wildcards> match(const std::string& pattern, std::string_view name) {
    std::optional<Wildcards> wildcards = match_pattern(pattern, name);
    if (wildcards) matched_.insert(&pattern);
    return wildcards;
  }

  bool matches(const std::vector<std::string>& patterns, std::string_view name) {
    bool any = false;
    for (const std::string& pattern : patterns) any |= match(pattern, name).has_value();
    return any;
  }

  /// Throws if a pattern matched nothing. A typo could silently leave a square matrix untransposed.
  void require_matched(std::string_view option, const std::string& pattern) const {
    if (matched_.contains(&pattern)) return;
    throw_error("the pattern ", Quoted{pattern}, " of the option '", option, "' matches no tensor",
                example_.empty() ? concat(", since none has the prefix ", Quoted{options_.prefix})
                                 : concat("; it is matched with names such as ", Quoted{example_}));
  }

  /// Returns advice for a missing tensor, which the file may have under another prefix.
  [[nodiscard]] static std::string hint(const std::string& wanted, const ImportReport& report) {
    for (const std::string& name : report.unused) {
      if (!name.ends_with("." + wanted)) continue;
      return concat("; try the prefix ", Quoted{name.substr(0, name.size() - wanted.size())});
    }
    return "; see the options 'prefix', 'rename', 'skip' and 'allow_missing'";
  }

  ImportOptions options_;
  std::map<std::string, Source, std::less<>> sources_;
  std::string_view example_;
  std::vector<std::string> skipped_;
  std::set<std::string, std::less<>> skipped_names_;  // These are the model's names.
  std::set<std::string> missing_;
  std::set<const std::string*> matched_;
  std::set<const std::string*> matched_in_file_;
};

/// Both types must be `is_float`. `bfloat16` has the range of `float`.
constexpr bool may_overflow(DataType from, DataType to) {
  return from != to && (to == data_type_of<float16>() || from == data_type_of<double>());
}

/// One import of weights, which checks everything before it writes anything.
class Import {
 public:
  /// `is_compared` says whether other ranks import too, so that `describe` is needed.
  Import(const std::string& path, ImportOptions options, bool is_compared)
      : files_{path}, mapping_{files_, std::move(options)}, is_compared_{is_compared} {}

  void check(const Entry& entry) {
    const std::vector<const Source*> sources = sources_of(entry);
    for (const Source* source : sources) {
      require_fit(*source, entry);
      if (source != sources.front()) require_equal(*sources.front(), *source, entry);
    }
    if (sources.empty()) return;
    // A trial conversion throws if a number is too large for the model's type.
    if (may_overflow(type_named(sources.front()->stored->dtype).value_or(DataType{}), entry.type))
      read_chunks(*sources.front(), entry, [](auto /*offset*/, auto /*chunk*/) {});
    if (is_compared_) take_fingerprint(*sources.front(), entry);
  }

  /// Call it after checking all entries.
  [[nodiscard]] ImportReport report() const { return mapping_.report(); }

  /// Call it after checking all entries. Ranks whose texts differ would import different values.
  [[nodiscard]] const std::string& describe() const { return fingerprints_; }

  void fill(const Entry& entry) {
    const std::vector<const Source*> sources = sources_of(entry);
    if (sources.empty()) return;
    const Source& source = *sources.front();
    copier_.copy_in(source.is_transposed ? transposed(entry, source) : entry,
                    [&](std::int64_t offset, std::span<std::byte> run) {
                      read(source, entry.type, offset, run);
                    });
  }

 private:
  using Source = ImportMapping::Source;

  /// The file may have a tied tensor under any of its names.
  std::vector<const Source*> sources_of(const Entry& entry) {
    std::vector<std::string_view> names{entry.name};
    names.insert(names.end(), entry.aliases.begin(), entry.aliases.end());
    return mapping_.sources_of(names);
  }

  /// Fills `run` with the source's elements as `type`. `offset` counts bytes of that type.
  void read(const Source& source, DataType type, std::int64_t offset, std::span<std::byte> run) {
    const DataType stored = type_named(source.stored->dtype).value_or(DataType{});
    if (stored == type || !is_float(stored)) return source.file->read(*source.stored, offset, run);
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

  /// Returns the entry with the file's shape. A transposition only swaps the storage order.
  static Entry transposed(Entry entry, const Source& source) {
    Partition& partition = entry.partition;
    if (partition.is_split()) partition.dimension = 1 - partition.dimension;
    entry.shape = partition.part_shape(Shape::of(source.stored->shape));
    entry.order = entry.order == Order::column_major ? Order::row_major : Order::column_major;
    return entry;
  }

  /// Reads the source in chunks of the entry's type, and calls `use(offset, chunk)` for each.
  void read_chunks(const Source& source, const Entry& entry, RowMajorCopier::ChunkFunction use) {
    const auto bytes = static_cast<std::int64_t>(entry.type.size_of(entry.whole_shape().size()));
    std::vector<std::byte> chunk;
    for (std::int64_t offset = 0; offset < bytes; offset += chunk_bytes) {
      chunk.resize(static_cast<std::size_t>(std::min(chunk_bytes, bytes - offset)));
      read(source, entry.type, offset, chunk);
      use(offset, chunk);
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
      if (entry.partition.is_split() && stored.shape != as_stored(entry).shape)
        throw_error(Quoted{entry.name}, " is split, so it needs the shape ", text_of(stored.shape));
    }
    if (fits(stored, entry)) return;
    throw_error(Quoted{stored.name}, " is ", stored.describe_form(),
                source.is_transposed ? " when transposed, but " : " there, but ",
                as_stored(entry).describe_form(), " in the model");
  }

  /// Extents of 1 are ignored, and a flat array accepts any shape of its size.
  static bool fits(const StoredTensor& stored, const Entry& entry) {
    const std::optional<DataType> type = type_named(stored.dtype);
    StoredTensor wanted = as_stored(entry);
    if (!type) return false;
    if (type != type_named(wanted.dtype) && !(is_float(*type) && is_float(entry.type)))
      return false;
    std::vector<std::int64_t> shape = stored.shape;
    std::erase(shape, 1);
    std::erase(wanted.shape, 1);
    const bool is_flat = entry.shape.extents().size() == 1 && wanted.shape.size() == 1;
    return shape == wanted.shape || (is_flat && stored.bytes / type->bytes == wanted.shape.front());
  }

  /// Two copies of a tied tensor must agree, or one of them would be dropped.
  void require_equal(const Source& first, const Source& second, const Entry& entry) {
    std::vector<std::byte> theirs;
    read_chunks(first, entry, [&](std::int64_t offset, std::span<std::byte> ours) {
      theirs.resize(ours.size());
      read(second, entry.type, offset, theirs);
      if (std::equal(ours.begin(), ours.end(), theirs.begin()) &&
          first.is_transposed == second.is_transposed)
        return;
      throw_error(Quoted{first.stored->name}, " and ", Quoted{second.stored->name},
                  " differ there, but are tied in the model; untie them, or skip one");
    });
  }

  WeightFiles files_;
  ImportMapping mapping_;
  bool is_compared_;
  std::string fingerprints_;
  RowMajorCopier copier_;
  std::vector<std::byte> scratch_;
};

DDP_DECL ImportReport import_state(StateDict state, const std::string& path,
                                   const ImportOptions& options) {
  state.is_for_weights = true;
  const FileOperation operation{state, "import_weights", "import", path};
  std::unique_ptr<Import> source;
  ImportReport report;
  operation.run_on_all_ranks([&] {
    source = std::make_unique<Import>(path, options, state.world->size() > 1);
    state.for_each_entry(Traversal::validate, [&](const Entry& entry) { source->check(entry); });
    report = source->report();
  });
  operation.require_same_text(source->describe());
  state.rewrite([&](const Entry& entry) { source->fill(entry); });
  operation.agree_on_error({});
  return report;
}

}  // namespace ddp::detail

DDP_DECL ddp::WeightsInfo ddp::inspect_weights(const std::string& path) {
  const detail::WeightFiles files{path};
  WeightsInfo info{{}, files.metadata()};
  for (const auto& [name, tensor] : files.tensors())
    info.tensors[tensor.stored->name] = {tensor.stored->dtype, tensor.stored->shape};
  return info;
}
