#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <doctest/doctest.h>

namespace test {

/// The message of the `ddp::Error` that `action` throws, or "no error".
std::string error_of(const std::function<void()>& action);

void check_mentions(const std::string& message, std::initializer_list<std::string_view> parts);

/// The largest difference between corresponding elements. Infinite for a NaN or unequal sizes.
double distance(const std::vector<double>& a, const std::vector<double>& b);

template <class T>
double distance(const std::vector<T>& a, const std::vector<double>& b) {
  return distance(std::vector<double>(a.begin(), a.end()), b);
}

template <class A, class B>
bool same_bits(const A& a, const B& b) {
  return std::ranges::equal(std::as_bytes(std::span{a}), std::as_bytes(std::span{b}));
}

}  // namespace test

template <class T>
struct doctest::StringMaker<std::vector<T>> {
  static String convert(const std::vector<T>& values) {
    String text = "[";
    for (const T& value : values) text += (text.size() > 1 ? ", " : "") + toString(value);
    return text + "]";
  }
};
