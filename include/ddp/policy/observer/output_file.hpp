#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/warn.hpp"
#include "ddp/error.hpp"
#include "ddp/policy/observer/concept.hpp"

namespace ddp::detail {

/// A file to which an observer adds records. A failure to open it throws. A failure to write only
/// warns, since a full disk is no reason to end a run, and leaves no partial record behind.
class OutputFile {
 public:
  enum class Mode : bool { truncate, append };

  /// Throws if the file holds something that does not begin with `signature`, and so is not an
  /// earlier output of this kind. Several jobs may append to one file.
  OutputFile(const std::string& path, Mode mode, std::string_view signature = {})
      : file_{open(path, mode)}, is_shared_{mode == Mode::append} {
    constexpr std::int64_t enough = 64;
    const std::string opening =
        file_.size() > 0
            ? trimmed(File::for_reading(path).read_text(0, std::min(enough, file_.size())))
            : "";
    if (!opening.empty() && !opening.starts_with(signature))
      throw_error("cannot write to ", Quoted{path}, ": it holds something else; name a new file");
    if (!is_shared_) file_.truncate(0);
    end_ = file_.size();
  }

  [[nodiscard]] std::int64_t size() const { return end_; }

  /// Adds `record`, followed by `closing`, which the next call overwrites.
  void add(std::string_view record, std::string_view closing = {}) {
    try {
      if (is_shared_) end_ = file_.status().st_size;
      write(concat(record, closing));
      end_ += std::ssize(record);
    } catch (const Error& error) {
      if (!std::exchange(has_warned_, true))
        warn(concat(error.what(), "; training goes on, with gaps in that file"));
      roll_back(closing);
    }
  }

 private:
  static File open(const std::string& path, Mode mode) {
    require_path(path);
    make_directories(parent_of(path));
    return mode == Mode::truncate ? File::for_writing(path) : File::for_appending(path);
  }

  void write(std::string_view text) const { file_.write(end_, std::as_bytes(std::span{text})); }

  void roll_back(std::string_view closing) {
    try {
      write(closing);
      file_.truncate(end_ + std::ssize(closing));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): `add` has warned.
    }
  }

  File file_;
  bool is_shared_;
  std::int64_t end_ = 0;
  bool has_warned_ = false;
};

inline OutputFilePointer open_output(const std::string& path, OutputFile::Mode mode,
                                     std::string_view signature = {}) {
  return {new OutputFile{path, mode, signature}, [](OutputFile* file) { delete file; }};
}

}  // namespace ddp::detail
