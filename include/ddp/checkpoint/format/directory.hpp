/// The layout of one checkpoint's directory: its files, their manifest, and the atomic commit.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ddp/checkpoint/entry.hpp"
#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/json.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

inline constexpr std::array sections{Section::model, Section::optimizer, Section::extras};

/// The name of a `per_rank` tensor ends with this suffix and the number of its rank.
inline constexpr std::string_view rank_suffix = "@rank";

template <class T>
struct PerSection {
  std::array<T, sections.size()> items{};

  T& operator[](Section section) { return items[static_cast<std::size_t>(section)]; }
  const T& operator[](Section section) const { return items[static_cast<std::size_t>(section)]; }
};

inline std::string_view name_of(Section section) {
  return PerSection<std::string_view>{{"model", "optimizer", "extras"}}[section];
}

inline std::string file_name_of(Section section) {
  return std::string{name_of(section)} + ".safetensors";
}

/// Thrown for a later release's manifest. It is not damaged, so a resume must not skip it.
class NewerFormat : public Error {
 public:
  using Error::Error;
};

/// The file that makes a directory a checkpoint: its version, and the checksums of the others.
struct Manifest {
  static constexpr std::string_view file_name = "ddp-checkpoint.json";
  static constexpr std::int64_t current_version = 1;
  static constexpr std::int64_t max_bytes = 300'000'000;

  struct Checksums {
    Crc header = 0;
    std::map<std::string, Crc> tensors{};
  };

  /// The number of ranks that saved the checkpoint.
  std::int64_t ranks = 0;
  /// Whether a `Checkpoints` wrote it, and so may delete it.
  bool is_managed = false;
  PerSection<Checksums> files{};

  [[nodiscard]] std::string json() const {
    const std::string start = up_to_checksum();
    return concat(start, crc32c(start), "\n}\n");
  }

  /// The checksum covers what `json` would write, so a text with other line ends or spacing passes.
  static Manifest parse(std::string_view json) {
    if (json.starts_with("\xef\xbb\xbf")) json.remove_prefix(3);
    const std::int64_t version = parse_version(json);
    std::optional<Manifest> manifest;
    try {
      manifest = parse_current(json);
    } catch (const Error&) {
      if (version <= current_version) throw;
      throw NewerFormat{
          concat("it has version ", version,
                 " of the checkpoint format, and this release of ddp reads up to version ",
                 current_version)};
    }
    if (version != current_version)
      throw_error("it is damaged: its version, ", version, ", does not fit its checksum");
    return std::move(*manifest);
  }

  static std::string read_json(const std::string& path) {
    const File file = File::for_reading(path);
    if (file.size() > max_bytes)
      throw_error("cannot read ", Quoted{path}, ": it is over the limit of ", max_bytes, " bytes");
    return file.read_text(0, file.size());
  }

 private:
  [[nodiscard]] std::string up_to_checksum() const {
    std::string json = concat("{\n \"version\": ", current_version, ",\n \"ranks\": ", ranks,
                              ",\n \"managed\": ", is_managed ? 1 : 0, ",\n");
    for (const Section section : sections) {
      json += concat(" ", JsonString{file_name_of(section)},
                     ": {\n  \"header\": ", files[section].header, ",\n  \"tensors\": {");
      for (const auto& [name, crc] : files[section].tensors)
        json += concat(json.back() == '{' ? "" : ",", "\n   ", JsonString{name}, ": ", crc);
      json += "\n  }\n },\n";
    }
    return json + " \"checksum\": ";
  }

  /// Reads only "version", the one key that every later format will keep.
  static std::int64_t parse_version(std::string_view json) {
    std::int64_t version = 0;
    JsonReader reader{json};
    reader.object([&](const std::string& key) {
      key == "version" ? static_cast<void>(version = reader.natural()) : reader.skip();
    });
    reader.expect_end();
    return version;
  }

  static Manifest parse_current(std::string_view json) {
    Manifest manifest;
    std::optional<Crc> checksum;
    JsonReader reader{json};
    reader.object([&](const std::string& key) {
      for (const Section section : sections) {
        if (key == file_name_of(section)) return parse_checksums(reader, manifest.files[section]);
      }
      if (key == "ranks") {
        manifest.ranks = reader.natural();
      } else if (key == "managed") {
        manifest.is_managed = reader.natural(1) == 1;
      } else if (key == "checksum") {
        checksum = parse_crc(reader);
      } else {
        require_key(key, "version");
        reader.skip();
      }
    });
    if (checksum != crc32c(manifest.up_to_checksum()))
      throw_error("it is damaged: its checksum is wrong");
    return manifest;
  }

  static void parse_checksums(JsonReader& reader, Checksums& file) {
    reader.object([&](const std::string& key) {
      if (key == "header") {
        file.header = parse_crc(reader);
      } else {
        require_key(key, "tensors");
        reader.object([&](const std::string& name) { file.tensors[name] = parse_crc(reader); });
      }
    });
  }

  static void require_key(const std::string& key, std::string_view expected) {
    if (key != expected) throw_error("it has the unknown key ", Quoted{key});
  }

  static Crc parse_crc(JsonReader& reader) {
    return static_cast<Crc>(reader.natural(std::numeric_limits<Crc>::max()));
  }
};

inline void verify_header(const TensorFile& file, const Manifest::Checksums& expected) {
  if (file.header_crc() == expected.header) return;
  throw_error(Quoted{file.path()},
              " is damaged, or is from another checkpoint: its header has the wrong checksum");
}

/// Throws unless every tensor has its checksum. `shares` holds, for each tensor, the exclusive or
/// of the CRC shares of all its parts.
inline void verify_tensors(const TensorFile& file, const Manifest::Checksums& expected,
                           std::span<const Crc> shares) {
  for (std::size_t i = 0; const StoredTensor& tensor : file.table().tensors()) {
    const auto crc = expected.tensors.find(tensor.name);
    if (crc != expected.tensors.end() && crc->second == crc_of_shares(shares[i++], tensor.bytes))
      continue;
    throw_error(Quoted{file.path()}, " is damaged: ", Quoted{tensor.name},
                " has the wrong checksum");
  }
}

/// The directory of one checkpoint, which a new checkpoint replaces atomically.
///
/// A save writes into a hidden staging directory, and commits by renaming that to `.ddp-committed`.
/// The files then move up one by one, and a reader looks for each there first. So a kill at any
/// point leaves the old checkpoint or the new one. Other files in the directory are left alone.
class Folder {
 public:
  /// This key in its metadata marks a safetensors file as part of a checkpoint.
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

  /// Returns the path from which to read one of the checkpoint's files.
  [[nodiscard]] std::string locate(std::string_view name) const {
    const std::string moving = path_in(committed(), name);
    return path_exists(moving) ? moving : path_in(path_, name);
  }

  /// Returns whether a save into this directory has ever reached its commit.
  [[nodiscard]] bool has_files() const {
    const std::vector<std::string> names = file_names();
    return std::any_of(names.begin(), names.end(),
                       [&](const std::string& name) { return path_exists(locate(name)); });
  }

  [[nodiscard]] std::string staging(std::string_view token) const {
    return path_in(path_, concat(staging_prefix, token));
  }

  /// Cleans up after interrupted saves. One rank calls it during a save, before the commit.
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

  /// The manifest is last, so that an interrupted removal leaves it in place.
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
