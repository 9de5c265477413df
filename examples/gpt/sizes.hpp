#pragma once

#include <cstdint>

namespace gpt {

/// The defaults are those of nanoGPT's recipe for a CPU.
struct Sizes {
  std::int64_t vocabulary = 0;
  /// The most tokens that the model sees at once.
  std::int64_t context = 64;
  std::int64_t layers = 4;
  std::int64_t heads = 4;
  /// The width must be a multiple of `heads`.
  std::int64_t width = 128;

  [[nodiscard]] std::int64_t parameters() const {
    return (vocabulary + context + 2) * width + layers * (12 * width + 13) * width;
  }

  /// Estimates the memory of all ranks together. A parameter takes 16 bytes, of which `whole` are
  /// replicated on every rank. The activations are those of `batch` sequences of `length` tokens.
  [[nodiscard]] double training_bytes(std::int64_t ranks, std::int64_t batch, std::int64_t length,
                                      std::int64_t whole) const {
    const std::int64_t token_floats =
        layers * (18 * width + heads * length) + 13 * width + vocabulary;
    return static_cast<double>(16 + (ranks - 1) * whole) * static_cast<double>(parameters()) +
           4 * static_cast<double>(batch * length) * static_cast<double>(token_floats);
  }
};

}  // namespace gpt
