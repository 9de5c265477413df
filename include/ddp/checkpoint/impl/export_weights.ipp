#pragma once

#include <chrono>
#include <functional>
#include <numeric>
#include <span>
#include <string_view>

#include "ddp/checkpoint/format/directory.hpp"
#include "ddp/checkpoint/format/row_major_copier.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/checkpoint/io/file_operation.hpp"
#include "ddp/checkpoint/io/save.hpp"
#include "ddp/checkpoint/weights.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"
#include "ddp/world/supervisor.hpp"

namespace ddp::detail {

inline constexpr std::string_view draft_prefix = ".ddp-exporting-";

/// Checks that `path` may be replaced, creates its directory, and removes the temporary files of
/// exports that were killed. It leaves recent ones, which may be another process's.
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

/// Combines the CRC shares of all tensors into one number, which also adds up by exclusive or.
inline Crc combine_shares(std::span<const Crc> shares) {
  return crc_remainder(std::as_bytes(shares));
}

/// The ranks write a temporary file together, which then replaces the file that `path` leads to.
DDP_DECL void export_state(StateDict state, const std::string& path, const ExportOptions& options) {
  state.is_for_weights = true;
  state.prefix = options.prefix;
  const FileOperation operation{state, "export_weights", "export to", path};
  PerSection<Metadata> metadata{{options.metadata}};
  metadata[Section::model].try_emplace("format", "pt");
  const SavePlan plan{state, operation, metadata};
  state.require_equal_replicas();
  const TensorTable& table = plan.table(Section::model);
  operation.require_same_text(concat("a header with the checksum ", crc32c(table.header())));

  const bool is_first = state.world->rank() == 0;
  std::string target;
  operation.run_on_all_ranks([&] {
    require_path(path);
    target = follow_links(path);
  });
  const std::string draft =
      path_in(parent_of(target), concat(draft_prefix, make_token(*state.world)));
  try {
    operation.run_on_all_ranks([&] {
      if (!is_first) return;
      prepare_export(target);
      File::in_place_of(target, draft);
    });
    Crc difference = 0;  // What the ranks write must cancel what they read back.
    operation.run_on_all_ranks([&] {
      if (!path_exists(draft))
        throw_error("the ranks must all name one file, on a file system that they share");
      TensorFileWriter file{File::for_writing(draft), table, is_first};
      RowMajorCopier copier;
      plan.for_each_item(
          state, [&](const Entry& entry, std::size_t index) { copier.write(entry, file, index); });
      file.sync();
      difference = combine_shares(file.crc_shares());
    });
    operation.run_on_all_ranks([&] {
      difference ^=
          combine_shares(TensorFile{draft}.crc_shares(state.world->rank(), state.world->size()));
    });
    const std::vector<Crc> differences = state.world->all_gather(difference);
    operation.run_on_all_ranks([&] {
      if (!is_first) return;
      if (std::accumulate(differences.begin(), differences.end(), Crc{}, std::bit_xor{}) != 0)
        throw_error("the file system does not hold what the ranks have written");
      supervisor_of(*state.world).require_membership();
      rename_path(draft, target);
      sync_directory(parent_of(target));
    });
  } catch (const Error&) {
    static_cast<void>(operation.attempt([&] { remove_file(draft); }));
    throw;
  }
}

}  // namespace ddp::detail
