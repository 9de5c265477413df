#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "ddp/checkpoint/catalog.hpp"
#include "ddp/checkpoint/errand.hpp"
#include "ddp/checkpoint/format/folder.hpp"
#include "ddp/checkpoint/format/manifest.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/checkpoint/format/section.hpp"
#include "ddp/checkpoint/format/tensor_file.hpp"
#include "ddp/checkpoint/state/entry.hpp"
#include "ddp/checkpoint/state/job_state.hpp"
#include "ddp/checkpoint/state/runs.hpp"
#include "ddp/checkpoint/state/scope.hpp"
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

/// Collective. The ranks write a temporary file together, which then replaces `path`.
inline void export_state(JobState state, const std::string& path, const ExportOptions& options) {
  state.is_for_weights = true;
  state.emit = [&, emit = state.emit](const Scope& scope) {
    emit(scope.with_prefix(options.prefix));
  };
  const Errand errand{state, "export_weights", "export to", path};
  PerSection<Metadata> metadata{{options.metadata}};
  metadata[Section::model].try_emplace("format", "pt");
  const Catalog catalog{state, errand, metadata};
  const TensorTable& table = catalog.table(Section::model);
  errand.require_same(concat("a header with the checksum ", crc32c(table.header())));

  const bool is_first = state.world->rank() == 0;
  const std::string draft =
      path_in(parent_of(path), concat(draft_prefix, make_token(*state.world)));
  try {
    errand.together([&] {
      require_path(path);
      if (!is_first) return;
      prepare_export(path);
      File::for_writing(draft);
    });
    errand.together([&] {
      if (!path_exists(draft))
        throw_error("the ranks must all name one file, on a file system that they share");
      TensorFileWriter file{draft, table, is_first};
      RunMover mover;
      catalog.for_each_share(state, [&](const Entry& entry, std::size_t index) {
        mover.take_from(entry, [&](std::int64_t offset, std::span<std::byte> run) {
          file.write(index, offset, run);
        });
      });
      file.sync();
    });
    errand.together([&] {
      if (!is_first) return;
      supervisor_of(*state.world).require_warrant();
      rename_path(draft, path);
      sync_directory(parent_of(path));
    });
  } catch (const Error&) {
    static_cast<void>(errand.attempt([&] { remove_file(draft); }));
    throw;
  }
}

}  // namespace detail

}  // namespace ddp
