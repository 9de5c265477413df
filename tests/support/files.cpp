#include "tests/support/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "ddp/checkpoint/format/safetensors.hpp"
#include "ddp/detail/posix/directory.hpp"
#include "ddp/detail/posix/file.hpp"

namespace test {

Scratch::Scratch() {
  const char* base = std::getenv("TEST_TMPDIR");  // NOLINT(concurrency-mt-unsafe)
  path_ = std::string{base != nullptr ? base : "/tmp"} + "/ddp-XXXXXX";
  if (::mkdtemp(path_.data()) == nullptr) ddp::detail::throw_file_error("create", path_);
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string read_file(const std::string& path) {
  const auto file = ddp::detail::File::for_reading(path);
  return file.read_text(0, file.size());
}

void write_file(const std::string& path, std::string_view bytes) {
  std::filesystem::create_directories(ddp::detail::parent_of(path));
  std::filesystem::remove(path);  // Truncating would make ext4 flush.
  std::ofstream{path, std::ios::binary} << bytes;
}

std::string names_in(const std::string& directory) {
  std::vector<std::string> names = ddp::detail::list_directory(directory);
  std::sort(names.begin(), names.end());
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : " ") + name;
  return text;
}

CapturedErrors::CapturedErrors()
    : capture_{::memfd_create("stderr", 0)}, original_{::dup(STDERR_FILENO)} {
  ::fcntl(capture_, F_SETFL, O_APPEND);
  ::dup2(capture_, STDERR_FILENO);
}

CapturedErrors::~CapturedErrors() {
  ::dup2(original_, STDERR_FILENO);
  ::close(original_);
  ::close(capture_);
}

std::string CapturedErrors::text() const {
  return read_file("/proc/self/fd/" + std::to_string(capture_));
}

std::string stored_bytes(const std::string& file, std::string_view tensor) {
  const ddp::detail::TensorFile source{file};
  const std::optional<std::size_t> index = source.table().find(tensor);
  if (!index) return "no such tensor";
  const ddp::detail::StoredTensor& stored = source.table().tensors()[*index];
  std::string bytes(static_cast<std::size_t>(stored.bytes), '\0');
  source.read(stored, 0, std::as_writable_bytes(std::span{bytes}));
  return bytes;
}

}  // namespace test
