#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "ddp/checkpoint/format/section.hpp"
#include "ddp/detail/crc32c.hpp"
#include "ddp/detail/json.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

/// A manifest that a later release wrote. It is not damaged, so nothing may pass over it.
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

  /// How many saved it.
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

  /// Whatever else later versions change, they keep this key.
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

}  // namespace ddp::detail
