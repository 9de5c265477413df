#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace test {

/// Creates an empty directory, and removes it with its contents on destruction.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] const std::string& path() const { return path_; }
  std::string operator/(std::string_view name) const { return path_ + "/" + std::string{name}; }

 private:
  std::string path_;
};

std::string read_file(const std::string& path);
/// Writes a file, and creates its parent directories if needed.
void write_file(const std::string& path, std::string_view bytes);

/// The names in a directory, sorted, with a space between them.
std::string names_in(const std::string& directory);

/// Captures all that this process and its children write to standard error during its lifetime.
class CapturedErrors {
 public:
  CapturedErrors();
  CapturedErrors(const CapturedErrors&) = delete;
  CapturedErrors& operator=(const CapturedErrors&) = delete;
  ~CapturedErrors();

  [[nodiscard]] std::string text() const;

 private:
  int capture_;
  int original_;
};

template <class T>
std::string bytes_of(const std::vector<T>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(T)};
}

/// The bytes of one tensor in a safetensors file.
std::string stored_bytes(const std::string& file, std::string_view tensor);

}  // namespace test
