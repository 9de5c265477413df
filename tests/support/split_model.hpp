#pragma once

#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "ddp/ddp.hpp"

#include "tests/support/noise.hpp"
#include "tests/support/platform.hpp"

namespace test {

using Numbers = std::vector<double>;
using Weights = std::map<std::string, Numbers>;

/// A model with every kind of mark. It has a tied embedding over a split vocabulary, a fused matrix
/// for queries, keys and values with two queries for each key, and splits that are uneven.
template <class T, class Peers = Communicator>
class SplitModel {
 public:
  static constexpr std::size_t width = 5;
  static constexpr std::size_t words = 11;

  explicit SplitModel(const ddp::Mesh& mesh)
      : vocabulary_{mesh, words}, queries_{mesh, 9, 4}, keys_{mesh, 9, 2}, peers_{mesh.tensor()} {
    ddp::for_each_parameter(*this, [seed = 0](const ddp::ParameterView<T>& view) mutable {
      const std::vector<float> whole =
          noise(seed++, static_cast<std::size_t>(view.whole_shape().size()));
      for (std::int64_t i = 0; T & x : view.value)
        x = static_cast<T>(whole[static_cast<std::size_t>(view.whole_index(i++))] / 2);
    });
  }

  void visit_parameters(auto&& visit) {
    visit("embedding", embedding, vocabulary_.along(0));
    visit("scale", scale);
    visit("gain", gain, ddp::partial_gradient, {.weight_decay = false});
    visit("qkv.weight", qkv, {.lr_scale = 2}, (queries_ + keys_ + keys_).along(0));
    visit("out.weight", out, queries_.along(1));
    visit("bias", bias);
    visit("head", embedding, vocabulary_.along(0));
  }

  /// Runs both passes for one sample, which make four sums of `width` numbers and one of the loss.
  ddp::Loss pass(std::size_t sample, ddp::Backward& backward) {
    const ddp::ValueGuard guard = backward.use(*this);
    const Numbers table = values_of(embedding), fused = values_of(qkv), projection = values_of(out);
    const Numbers input = one_hot(sample % words), target = one_hot(sample * sample % words);

    const Numbers x = sum(times_transposed(table, input));
    const Numbers h = product(x, values_of(scale));
    const Numbers u = product(h, values_of(gain));
    const Numbers mixed = times(fused, u);
    Numbers attended(static_cast<std::size_t>(queries_.size()));
    for_each_query(
        [&](auto q, auto k, auto v) { attended[q] = std::tanh(mixed[q] * mixed[k]) * mixed[v]; });
    const Numbers z = plus(plus(x, sum(times(projection, attended))), values_of(bias));
    Numbers error = plus(times(table, z), target, -1);
    const double loss = sum({times(error, error).front() / 2}).front();

    for (double& e : error) e *= backward.loss_scale();
    add_to(embedding, outer(error, z));
    const Numbers dz = sum(times_transposed(table, error));
    add_to(bias, dz);
    add_to(out, outer(dz, attended));
    before_ready();
    backward.ready(bias, out);
    const Numbers dattended = times_transposed(projection, dz);
    Numbers dmixed(mixed.size());  // NOLINT(misc-const-correctness): the lambda writes it.
    for_each_query([&](auto q, auto k, auto v) {
      const double score = std::tanh(mixed[q] * mixed[k]);
      const double dscore = dattended[q] * mixed[v] * (1 - score * score);
      dmixed[q] += dscore * mixed[k];
      dmixed[k] += dscore * mixed[q];
      dmixed[v] += dattended[q] * score;
    });
    add_to(qkv, outer(dmixed, u));
    const Numbers du = times_transposed(fused, dmixed);
    add_to(gain, product(du, h));
    const Numbers own_dh = product(du, values_of(gain));
    backward.ready(qkv, gain);
    const Numbers dh = forgets_sum ? own_dh : sum(own_dh);
    add_to(scale, product(dh, x));
    add_to(embedding, outer(input, plus(dz, product(dh, values_of(scale)))));
    return {.sum = loss, .count = 1 + sample % 3};
  }

  /// Returns this rank's elements at their places in the whole tensors, and 0 elsewhere.
  Weights own_weights() {
    Weights all;
    ddp::for_each_parameter(*this, [&](const ddp::ParameterView<T>& view) {
      Numbers& whole = all[std::string{view.name}];
      whole.resize(static_cast<std::size_t>(view.whole_shape().size()));
      for (std::int64_t i = 0; const T x : read(view.value))
        whole[static_cast<std::size_t>(view.whole_index(i++))] =
            static_cast<ddp::detail::Wide<T>>(x);
    });
    return all;
  }

  static void add_to(ddp::Parameter<T>& tensor, const Numbers& terms) {
    std::vector<T> rounded;
    for (const double x : terms)
      rounded.push_back(static_cast<T>(static_cast<ddp::detail::Wide<T>>(x)));
    add(tensor.grad(), rounded);
  }

 private:
  ddp::Split vocabulary_, queries_, keys_;
  Peers peers_;

 public:
  ddp::Parameter<T> embedding{{vocabulary_.size(), width}};
  ddp::Parameter<T> scale{{width}};
  ddp::Parameter<T> gain{{width}};
  ddp::Parameter<T> qkv{{(queries_ + keys_ + keys_).size(), width}};
  ddp::Parameter<T> out{{width, queries_.size()}};
  ddp::Parameter<T> bias{{width}};
  bool forgets_sum = false;
  /// It runs when the gradients of `bias` and `out` have been written.
  std::function<void()> before_ready = [] {};

 private:
  static Numbers values_of(ddp::Parameter<T>& tensor) {
    Numbers numbers;
    for (const T x : read(tensor.value())) numbers.push_back(static_cast<ddp::detail::Wide<T>>(x));
    return numbers;
  }

  Numbers sum(const Numbers& own) {
    Array<double> array{own.size()};
    write(array.span(), own);
    if constexpr (std::same_as<typename Peers::Device, ddp::Cpu>) {
      peers_.all_reduce(array.span());
    } else {
      peers_.all_reduce(array.span(), ddp::Stream{});
    }
    return read(array.span());
  }

  [[nodiscard]] Numbers one_hot(std::size_t word) const {
    Numbers own(static_cast<std::size_t>(vocabulary_.size()));
    const std::size_t index = word - static_cast<std::size_t>(vocabulary_.offset());
    if (index < own.size()) own[index] = 1;
    return own;
  }

  /// Calls `use` with the indices of each query, and of its key and its value.
  void for_each_query(const std::function<void(std::size_t, std::size_t, std::size_t)>& use) const {
    const auto queries = static_cast<std::size_t>(queries_.size());
    for (std::size_t q = 0; q < queries; ++q) {
      const std::size_t k = queries + q / 4 * 2 + q % 2;
      use(q, k, k + static_cast<std::size_t>(keys_.size()));
    }
  }

  static Numbers times(const Numbers& matrix, const Numbers& x) {
    Numbers y(matrix.size() / x.size());
    for (std::size_t i = 0; i < matrix.size(); ++i) y[i / x.size()] += matrix[i] * x[i % x.size()];
    return y;
  }

  static Numbers times_transposed(const Numbers& matrix, const Numbers& x) {
    Numbers y(matrix.size() / x.size());
    for (std::size_t i = 0; i < matrix.size(); ++i) y[i % y.size()] += matrix[i] * x[i / y.size()];
    return y;
  }

  static Numbers outer(const Numbers& column, const Numbers& row) {
    Numbers matrix;
    for (const double a : column) {
      for (const double b : row) matrix.push_back(a * b);
    }
    return matrix;
  }

  static Numbers product(Numbers a, const Numbers& b) {
    for (std::size_t i = 0; i < a.size(); ++i) a[i] *= b[i];
    return a;
  }

  static Numbers plus(Numbers a, const Numbers& b, double factor = 1) {
    for (std::size_t i = 0; i < a.size(); ++i) a[i] += factor * b[i];
    return a;
  }
};

/// Collective. Returns all elements of the whole model, in the order of the tensors' names. It adds
/// one for each element of an unsplit tensor that differs from that of the group's rank 0.
Numbers whole_weights(auto& model, const ddp::Mesh& mesh) {
  Numbers all;
  for (const auto& [name, own] : model.own_weights()) {
    const bool is_split = name == "embedding" || name.ends_with("weight");
    const Numbers whole = is_split ? mesh.tensor().sum(own) : mesh.tensor().broadcast(own);
    for (std::size_t i = 0; i < whole.size(); ++i)
      all.push_back(whole[i] + (!is_split && whole[i] != own[i] ? 1 : 0));
  }
  return all;
}

/// Collective. Runs `reduce` on the five samples of a step. They are dealt unevenly, so that some
/// replicas have several and some have none.
ddp::StepReport reduce_ragged(auto& trainer, auto& model, const ddp::Mesh& mesh) {
  std::vector<std::size_t> own;
  for (int i = 0; i < 5; ++i) {
    if (i * i % mesh.data().size() == mesh.data().rank())
      own.push_back(static_cast<std::size_t>(5 * trainer.steps() + i));
  }
  if (own.empty()) return trainer.reduce();
  auto next = own.begin();
  const auto closure = [&](ddp::Backward& pass) { return model.pass(*next++, pass); };
  while (next + 1 != own.end()) trainer.accumulate(closure);
  return trainer.reduce(closure);
}

}  // namespace test
