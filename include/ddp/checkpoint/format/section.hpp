#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace ddp::detail {

/// The files of tensors in a checkpoint.
enum class Section : std::uint8_t { model, optimizer, extras };

inline constexpr std::array sections{Section::model, Section::optimizer, Section::extras};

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

}  // namespace ddp::detail
