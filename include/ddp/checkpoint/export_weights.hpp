#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ddp/checkpoint/catalog.hpp"
#include "ddp/checkpoint/errand.hpp"
#include "ddp/checkpoint/format/folder.hpp"
#include "ddp/checkpoint/format/manifest.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/checkpoint/format/section.hpp"
#include "ddp/checkpoint/format/tensor_file.hpp"
#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/checkpoint/state/runs.hpp"
#include "ddp/checkpoint/state/scope.hpp"
#include "ddp/checkpoint/state/state_dict.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"

namespace ddp {

struct ExportOptions {
  /// Goes before every name, as in `"transformer."`.
  std::string prefix{};
  /// For the file's header. `format` is `pt` unless it is given here, which `transformers` asks
  /// for.
  std::map<std::string, std::string> metadata{};
};

namespace detail {

inline constexpr std::string_view draft_prefix = ".ddp-exporting-";

/// Also removes the drafts of exports that were killed. A recent one may be another process's.
inline void prepare_export(const std::string& path) {
  if (const PathKind kind = kind_of(path); kind == PathKind::directory || kind == PathKind::other)
    throw_error("it is not a regular file");
  const std::string directory = parent_of(path);
  if (Folder::is_checkpoint_file(path) && path_exists(path_in(directory, Manifest::file_name))) {
    throw_error("it is part of a checkpoint, and holds that one's weights already");
  }
  make_directories(directory);
  for (const std::string& name : list_directory(directory)) {
    const std::string file = path_in(directory, name);
    if (name.starts_with(draft_prefix) && time_since_change(file) > std::chrono::hours{1})
      remove_file(file);
  }
}

/// One number for the shares of all tensors. Like a share, it adds up by exclusive or.
inline Crc combine_shares(std::span<const Crc> shares) {
  return crc_remainder(std::as_bytes(shares));
}

/// Collective. The ranks write a temporary file together, which then replaces the file that `path`
/// leads to.
inline void export_state(StateDict state, const std::string& path, const ExportOptions& options) {
  state.is_for_weights = true;
  state.emit = [&, emit = state.emit](const Scope& scope) {
    emit(scope.with_prefix(options.prefix));
  };
  const Errand errand{state, "export_weights", "export to", path};
  PerSection<Metadata> metadata{{options.metadata}};
  metadata[Section::model].try_emplace("format", "pt");
  const Catalog catalog{state, errand, metadata};
  state.require_equal_replicas();
  const TensorTable& table = catalog.table(Section::model);
  errand.require_same(concat("a header with the checksum ", crc32c(table.header())));

  const bool is_first = state.world->rank() == 0;
  std::string target;
  errand.together([&] {
    require_path(path);
    target = follow_links(path);
  });
  const std::string draft =
      path_in(parent_of(target), concat(draft_prefix, make_token(*state.world)));
  try {
    errand.together([&] {
      if (!is_first) return;
      prepare_export(target);
      File::in_place_of(target, draft);
    });
    Crc difference = 0;  // What the ranks write and what they then read back cancel out.
    errand.together([&] {
      if (!path_exists(draft))
        throw_error("the ranks must all name one file, on a file system that they share");
      TensorFileWriter file{File::for_writing(draft), table, is_first};
      RunMover mover;
      catalog.for_each_share(state, [&](const Entry& entry, std::size_t index) {
        mover.take_from(entry, [&](std::int64_t offset, std::span<std::byte> run) {
          file.write(index, offset, run);
        });
      });
      file.sync();
      difference = combine_shares(file.crc_shares());
    });
    errand.together([&] {
      difference ^=
          combine_shares(TensorFile{draft}.crc_shares(state.world->rank(), state.world->size()));
    });
    const std::vector<Crc> differences = state.world->all_gather(difference);
    errand.together([&] {
      if (!is_first) return;
      if (std::accumulate(differences.begin(), differences.end(), Crc{}, std::bit_xor{}) != 0)
        throw_error("the file system does not hold what the ranks have written");
      supervisor_of(*state.world).require_membership();
      rename_path(draft, target);
      sync_directory(parent_of(target));
    });
  } catch (const Error&) {
    static_cast<void>(errand.attempt([&] { remove_file(draft); }));
    throw;
  }
}

}  // namespace detail

}  // namespace ddp
