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

namespace ddp::detail {

/// A file that an observer adds to. Opening it throws. Writing only warns, since a full disk is no
/// reason to end a run, and leaves no part of a record behind.
class OutputFile {
 public:
  enum class Start : bool { empty, at_its_end };

  /// Throws if the file holds something that does not begin with `signature`, and so is not an
  /// earlier output of this kind. Several jobs may add to one file's end.
  OutputFile(const std::string& path, Start start, std::string_view signature = {})
      : file_{open(path, start)}, is_shared_{start == Start::at_its_end} {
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

  /// `closing` follows it in the file until the next call.
  void add(std::string_view record, std::string_view closing = {}) {
    try {
      if (is_shared_) end_ = file_.status().st_size;
      write(concat(record, closing));
      end_ += std::ssize(record);
    } catch (const Error& error) {
      if (!std::exchange(has_warned_, true))
        warn(concat(error.what(), "; training goes on, with gaps in that file"));
      take_back(closing);
    }
  }

 private:
  static File open(const std::string& path, Start start) {
    require_path(path);
    make_directories(parent_of(path));
    return start == Start::empty ? File::for_writing(path) : File::for_appending(path);
  }

  void write(std::string_view text) const { file_.write(end_, std::as_bytes(std::span{text})); }

  void take_back(std::string_view closing) {
    try {
      write(closing);
      file_.truncate(end_ + std::ssize(closing));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it has warned.
    }
  }

  File file_;
  bool is_shared_;
  std::int64_t end_ = 0;
  bool has_warned_ = false;
};

}  // namespace ddp::detail
