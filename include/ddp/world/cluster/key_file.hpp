#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <span>
#include <string>

#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"
#include "ddp/detail/posix/machine.hpp"
#include "ddp/detail/quoted.hpp"
#include "ddp/detail/text.hpp"
#include "ddp/detail/utf8.hpp"
#include "ddp/error.hpp"

namespace ddp::detail {

inline std::string random_hex() {
  std::string text;
  for (const auto byte : random_digest()) append_hex(text, static_cast<unsigned char>(byte));
  return text;
}

/// Ranks on several machines may all try this at once. A link never replaces a file, so all of them
/// end up with the key of the first.
inline void create_key_file(const std::string& path) {
  make_directories(parent_of(path));
  const std::string draft = concat(path, "-", random_hex());
  const std::string key = random_hex() + "\n";
  {
    const File file = File::for_writing(draft, S_IRUSR | S_IWUSR);
    file.write(0, std::as_bytes(std::span{key}));
    file.sync();
  }
  const int code = ::link(draft.c_str(), path.c_str()) == 0 ? 0 : errno;
  remove_file(draft);
  if (code != 0 && code != EEXIST) throw_file_error("create", path, code);
}

/// Returns the secret of the user's jobs that are given no other, and creates it on first use.
inline std::string read_key_file(const std::string& home) {
  constexpr std::int64_t longest = 4096;
  if (home.empty()) throw_error("HOME is not set");
  const std::string path = path_in(home, ".ddp/secret");
  if (!path_exists(path)) create_key_file(path);
  const File file = File::for_reading(path);
  if ((file.status().st_mode & (S_IRWXG | S_IRWXO)) != 0)
    throw_error("other users can open ", Quoted{path}, "; run chmod 600 on it");
  std::string key = file.size() > longest ? "" : trimmed(file.read_text(0, file.size()));
  if (key.empty()) throw_error(Quoted{path}, " must hold a text of 1 to ", longest, " bytes");
  return key;
}

}  // namespace ddp::detail
