#pragma once

#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ddp/ddp.hpp"

#include "tests/support/noise.hpp"
#include "tests/support/platform.hpp"

namespace test {

/// A residual network that is split along both axes of a mesh. Its first and its last stage share a
/// table. It has five layers, so that stages are unequal, and some have none if there are more.
template <class T, class Peers = Communicator>
class StagedModel {
 public:
  using Numbers = std::vector<double>;
  static constexpr std::size_t width = 3;
  static constexpr int layers = 5;

  /// With `has_two_tables`, a rank that holds both ends has a table for each.
  explicit StagedModel(const ddp::Mesh& mesh, bool has_two_tables = false)
      : mesh_{&mesh}, hidden_{mesh, 9}, peers_{mesh.tensor()} {
    if (mesh.holds(0)) first_table = std::make_shared<Tensor>(ddp::Shape{width, width});
    if (mesh.holds(mesh.stages() - 1)) {
      last_table = first_table && !has_two_tables
                       ? first_table
                       : std::make_shared<Tensor>(ddp::Shape{width, width});
    }
    for (int layer = 0; layer < layers; ++layer) {
      if (mesh.holds(stage_of(layer)))
        held.emplace(layer,
                     Layer{Tensor{{hidden_.size(), width}}, Tensor{{hidden_.size(), width}}});
    }
    ddp::for_each_parameter(*this, [&](const ddp::ParameterView<T>& view) {
      int seed = 0;
      for (const char letter : view.name) seed = (31 * seed + letter) % 1009;
      const std::vector<float> whole = noise(seed, 27);
      for (std::int64_t i = 0; T & x : view.value)
        x = static_cast<T>(whole[static_cast<std::size_t>(view.whole_index(i++))] / 2);
    });
  }

  void visit_parameters(auto&& visit) {
    if (first_table) visit("table", *first_table, ddp::tied);
    for (auto& [number, layer] : held) {
      const std::string name = "layers." + std::to_string(number);
      visit(name + ".up", layer.up, hidden_.along(0));
      visit(name + ".down", layer.down, hidden_.along(0));
      visit(name + ".bias", layer.bias);
    }
    if (last_table) visit("table", *last_table, ddp::tied);
  }

  /// Returns the forward function for these samples. Sample s is 1 + s % 2 rows, and counts for
  /// nothing if s % 7 is 6.
  auto on(std::vector<std::size_t> samples) {
    return [this, own = std::move(samples)](ddp::Forward& pass) {
      const std::size_t sample = own.at(static_cast<std::size_t>(pass.micro_batch()));
      auto saved = std::make_unique<Saved>(forward(pass, sample));
      return [this, sample, kept = std::move(saved)](ddp::Backward& back) {
        backward(back, sample, *kept);
      };
    };
  }

  /// Collective. Returns all elements of the whole model, in the order of the tensors' names.
  Numbers whole_weights() {
    std::map<std::string, Numbers> all{{"table", Numbers(width * width)}};
    for (int layer = 0; layer < layers; ++layer) {
      for (const char* name : {".up", ".down", ".bias"})
        all["layers." + std::to_string(layer) + name].resize(9 * width);
    }
    ddp::for_each_parameter(*this, [&](const ddp::ParameterView<T>& view) {
      const bool is_split = view.whole_shape().size() == 9 * width;
      if ((!is_split && mesh_->tensor().rank() > 0) || (view.name == "table" && !last_table))
        return;
      for (std::int64_t i = 0; const T x : read(view.value))
        all.at(std::string{view.name})[static_cast<std::size_t>(view.whole_index(i++))] = widen(x);
    });
    Numbers joined;
    for (const auto& tensor : all)
      joined.insert(joined.end(), tensor.second.begin(), tensor.second.end());
    return mesh_->pipeline().sum(mesh_->tensor().sum(joined));
  }

  using Tensor = ddp::Parameter<T>;
  struct Layer {
    Tensor up;
    Tensor down;
    Tensor bias{{width}};
  };

  std::shared_ptr<Tensor> first_table, last_table;
  std::map<int, Layer> held;
  /// The layer that no sample goes through, if any.
  int skipped_layer = -1;
  /// It runs in each backward function, before anything is sent.
  std::function<void(ddp::Backward&)> in_backward = [](ddp::Backward& /*back*/) {};

  static void add_to(Tensor& tensor, const Numbers& terms) {
    std::vector<T> rounded;
    for (const double x : terms) rounded.push_back(static_cast<T>(static_cast<Wide>(x)));
    add(tensor.grad(), rounded);
  }

 private:
  using Wide = ddp::detail::Wide<T>;

  struct Saved {
    std::map<int, std::pair<Numbers, Numbers>> inputs_and_hidden;
    Numbers output;
    Numbers error;
  };

  static double widen(T x) { return static_cast<Wide>(x); }
  static std::size_t rows_of(std::size_t sample) { return sample % 7 == 6 ? 0 : 1 + sample % 2; }
  static Numbers data_of(std::size_t sample, int kind) {
    const std::vector<float> numbers =
        noise(2 * static_cast<int>(sample) + kind, rows_of(sample) * width);
    return {numbers.begin(), numbers.end()};
  }
  [[nodiscard]] int stage_of(int layer) const { return layer * mesh_->stages() / layers; }

  Saved forward(ddp::Forward& pass, std::size_t sample) {
    const ddp::ValueGuard guard = pass.use(*this);
    Saved saved;
    Numbers x =
        pass.is_first() ? times_rows(data_of(sample, 0), *first_table) : receive(pass, sample);
    for (auto& [number, layer] : held) {
      if (stage_of(number) != pass.stage() || number == skipped_layer) continue;
      Numbers hidden = times_rows(x, layer.up);
      for (double& h : hidden) h = std::tanh(h);
      saved.inputs_and_hidden[number] = {x, hidden};
      const Numbers y = sum(times_columns(hidden, layer.down)), bias = values_of(layer.bias);
      for (std::size_t i = 0; i < x.size(); ++i) x[i] += y[i] + bias[i % width];
    }
    if (!pass.is_last()) {
      send(pass, x);
      return saved;
    }
    saved.output = x;
    saved.error = times_rows(x, *last_table);
    double loss = 0;
    for (std::size_t i = 0; const double target : data_of(sample, 1)) {
      double& error = saved.error[i++];
      error -= target;
      loss += error * error / 2;
      error *= pass.loss_scale();
    }
    pass.report({.sum = loss, .count = rows_of(sample)});
    return saved;
  }

  void backward(ddp::Backward& back, std::size_t sample, const Saved& saved) {
    const ddp::ValueGuard guard = back.use(*this);
    if (back.is_last()) add_to(*last_table, outer(saved.error, saved.output, width));
    Numbers dx = back.is_last() ? times_columns(saved.error, *last_table) : receive(back, sample);
    for (int number = layers; number-- > 0;) {
      if (stage_of(number) != back.stage()) continue;
      Layer& layer = held.at(number);
      if (number == skipped_layer) {
        back.unused(layer.up, layer.down, layer.bias);
        continue;
      }
      const auto& kept = saved.inputs_and_hidden.at(number);
      const auto units = static_cast<std::size_t>(hidden_.size());
      Numbers dhidden = times_rows(dx, layer.down);
      for (std::size_t i = 0; const double h : kept.second) dhidden[i++] *= 1 - h * h;
      add_to(layer.bias, outer(Numbers(rows_of(sample), 1), dx, 1));
      back.ready(layer.bias);
      back.later([&layer, &kept, units, dx, dhidden] {
        add_to(layer.down, outer(kept.second, dx, units));
        add_to(layer.up, outer(dhidden, kept.first, units));
      });
      back.ready(layer.up, layer.down);
      for (std::size_t i = 0; const double term : sum(times_columns(dhidden, layer.up)))
        dx[i++] += term;
    }
    in_backward(back);
    back.is_first() ? add_to(*first_table, outer(dx, data_of(sample, 0), width)) : send(back, dx);
  }

  static Numbers values_of(Tensor& tensor) {
    Numbers numbers;
    for (const T x : read(tensor.value())) numbers.push_back(widen(x));
    return numbers;
  }

  /// Returns x W^T.
  static Numbers times_rows(const Numbers& x, Tensor& tensor) {
    const Numbers w = values_of(tensor);
    const std::size_t units = w.size() / width;
    Numbers y(x.size() / width * units);
    for (std::size_t i = 0; i < y.size() * width; ++i)
      y[i / width] += x[i / w.size() * width + i % width] * w[i % w.size()];
    return y;
  }

  /// Returns h W.
  static Numbers times_columns(const Numbers& h, Tensor& tensor) {
    const Numbers w = values_of(tensor);
    Numbers y(h.size() / (w.size() / width) * width);
    for (std::size_t i = 0; i < h.size() * width; ++i)
      y[i / w.size() * width + i % width] += h[i / width] * w[i % w.size()];
    return y;
  }

  /// Returns h^T x, where h has `units` columns.
  static Numbers outer(const Numbers& h, const Numbers& x, std::size_t units) {
    Numbers w(units * width);
    for (std::size_t i = 0; i < h.size() * width; ++i)
      w[i % w.size()] += h[i / width] * x[i / w.size() * width + i % width];
    return w;
  }

  Numbers sum(const Numbers& own) {
    if (mesh_->tensor().size() == 1 || own.empty()) return own;
    Array<double> array{own.size()};
    write(array.span(), own);
    if constexpr (std::same_as<typename Peers::Device, ddp::Cpu>) {
      peers_.all_reduce(array.span());
    } else {
      peers_.all_reduce(array.span(), ddp::Stream{});
    }
    return read(array.span());
  }

  static void send(auto& pass, const Numbers& numbers) {
    Array<double> array{numbers.size()};
    write(array.span(), numbers);
    pass.send(array.view());
  }

  static Numbers receive(auto& pass, std::size_t sample) {
    Array<double> array{rows_of(sample) * width};
    pass.receive(array.view());
    return read(array.span());
  }

  const ddp::Mesh* mesh_;
  ddp::Split hidden_;
  Peers peers_;
};

/// Returns this replica's samples for a step. They are dealt unevenly, so that some replicas have
/// more than a pipeline has ranks, some fewer, and some none.
inline std::vector<std::size_t> ragged_samples(std::int64_t step, const ddp::Mesh& mesh) {
  std::vector<std::size_t> own;
  for (int i = 0; i < 7; ++i) {
    if (i * i % mesh.data().size() == mesh.data().rank())
      own.push_back(static_cast<std::size_t>(7 * step + i));
  }
  return own;
}

}  // namespace test
