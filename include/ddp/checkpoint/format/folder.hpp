#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/checkpoint/format/manifest.hpp"
#include "ddp/checkpoint/format/section.hpp"
#include "ddp/checkpoint/format/tensor_file.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// The directory of one checkpoint, and the way in which a new one replaces the old at one stroke.
///
/// A save writes into a hidden staging directory. Renaming that to `.ddp-committed` is the stroke.
/// The files then move up one by one, and a reader looks for each there first. So a kill at any
/// point leaves the old checkpoint or the new one, and other files in the directory are left alone.
class Folder {
 public:
  /// In the metadata of a checkpoint's files of tensors.
  static constexpr const char* section_key = "ddp_checkpoint";

  static bool is_checkpoint_file(const std::string& file) {
    try {
      return TensorFile{file}.table().metadata().contains(section_key);
    } catch (const Error&) {
      return false;
    }
  }

  explicit Folder(std::string path) : path_{std::move(path)} {}

  [[nodiscard]] const std::string& path() const { return path_; }

  /// Where to read one of the checkpoint's files.
  [[nodiscard]] std::string locate(std::string_view name) const {
    const std::string moving = path_in(committed(), name);
    return path_exists(moving) ? moving : path_in(path_, name);
  }

  /// Whether a save has ever got as far as its commit.
  [[nodiscard]] bool has_files() const {
    const std::vector<std::string> names = file_names();
    return std::any_of(names.begin(), names.end(),
                       [&](const std::string& name) { return path_exists(locate(name)); });
  }

  [[nodiscard]] std::string staging(std::string_view token) const {
    return path_in(path_, concat(staging_prefix, token));
  }

  /// One rank calls this during a save, and before its commit. It clears up after saves that were
  /// cut short.
  void prepare(std::string_view token) const {
    move_up();
    remove_stagings_but(staging(token));
    for (const std::string& name : file_names()) {
      if (kind_of(locate(name)) == PathKind::link)
        throw_error(Quoted{locate(name)}, " is a link, whose target would keep the old checkpoint");
    }
    if (path_exists(locate(Manifest::file_name))) return;
    for (const Section section : sections) require_replaceable(locate(file_name_of(section)));
  }

  /// Opens a staged file, with the permissions of the one that it will replace.
  [[nodiscard]] File stage(std::string_view token, std::string_view name) const {
    return File::in_place_of(locate(name), path_in(staging(token), name));
  }

  /// Requires that the staged files are durable.
  void commit(std::string_view token) const {
    sync_directory(staging(token));
    rename_path(staging(token), committed());
    sync_directory(path_);
    move_up();
  }

  /// Removes the checkpoint, and then the directory if nothing else is in it.
  void remove() const {
    move_up();
    remove_stagings_but({});
    for (const std::string& name : file_names()) remove_file(path_in(path_, name));
    remove_directory_if_empty(path_);
  }

 private:
  static constexpr std::string_view staging_prefix = ".ddp-saving-";

  [[nodiscard]] std::string committed() const { return path_in(path_, ".ddp-committed"); }

  /// The manifest is last, so that it outlasts a removal that is cut short.
  static std::vector<std::string> file_names() {
    return {file_name_of(Section::model), file_name_of(Section::optimizer),
            file_name_of(Section::extras), std::string{Manifest::file_name}};
  }

  void move_up() const {
    if (!path_exists(committed())) return;
    for (const std::string& name : file_names()) {
      if (const std::string from = path_in(committed(), name); path_exists(from))
        rename_path(from, path_in(path_, name));
    }
    sync_directory(path_);
    remove_flat_directory(committed());
  }

  void remove_stagings_but(const std::string& kept) const {
    for (const std::string& name : list_directory(path_)) {
      if (name.starts_with(staging_prefix) && path_in(path_, name) != kept)
        remove_flat_directory(path_in(path_, name));
    }
  }

  static void require_replaceable(const std::string& file) {
    if (path_exists(file) && !is_checkpoint_file(file))
      throw_error(Quoted{file}, " is in the way, and is not part of a checkpoint");
  }

  std::string path_;
};

}  // namespace ddp::detail
