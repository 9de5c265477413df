// Short random programs over the public calls, against a plain model of one rank.
#include <signal.h>  // NOLINT(modernize-deprecated-headers): <csignal> need not declare POSIX.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <random>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/checkpoint/disk.hpp"
#include "tests/support/files.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

constexpr std::size_t elements = 37;
constexpr ddp::SamplerOptions data{.samples = 20, .global_batch = 4, .shuffle = false};
constexpr float rate = 0.0625;

struct Action {
  enum class Kind : std::uint8_t {
    step,
    step_and_die,
    edit_and_tell,
    /// All ranks write alike, and none calls `values_changed`.
    edit_in_silence,
    /// This is a mistake, which the plain model leaves out.
    edit_on_last_rank,
    halve_rate,
    save,
    load,
  };

  Kind kind = Kind::step;
  /// An element to edit, or the place of the save to load.
  std::size_t place = 0;
  float value = 0;
};

using Program = std::vector<Action>;
using enum Action::Kind;

/// Whole numbers, so that every sum is exact.
float gradient_of(std::int64_t sample, std::size_t element) {
  return static_cast<float>((sample + static_cast<std::int64_t>(element)) % 5 - 2);
}

Program make_program(std::mt19937& random, bool has_kill) {
  Program program;
  std::vector<std::size_t> saves;
  while (program.size() < 14) {
    constexpr std::array kinds{
        step,       step, step, step, step, step, edit_and_tell, edit_in_silence, edit_on_last_rank,
        halve_rate, save, save, load, load};
    Action action{kinds.at(random() % kinds.size()), random() % elements,
                  static_cast<float>(random() % 9)};
    if (action.kind == save) saves.push_back(program.size());
    if (action.kind == load && saves.empty()) continue;
    if (action.kind == load) action.place = saves[action.place % saves.size()];
    if (action.kind == edit_on_last_rank && (has_kill || random() % 3 > 0)) continue;
    program.push_back(action);
  }
  if (has_kill) program.insert(program.end(), {{step_and_die}, {step}});
  program.push_back({save});
  return program;
}

template <class T>
std::vector<float> run_plainly(const Program& program) {
  struct State {
    std::vector<T> values = std::vector<T>(elements);
    std::vector<float> masters = std::vector<float>(elements);
    float lr = rate;
    std::int64_t sample = 0;
  } state;
  const auto follow_edits = [&] {
    for (std::size_t i = 0; i < elements; ++i) {
      const float value = state.values[i];
      const float moved = state.masters[i] - float{T{state.masters[i]}} + value;
      state.masters[i] = float{T{moved}} == value ? moved : value;
    }
  };
  std::map<std::size_t, State> saved;
  for (std::size_t place = 0; const Action& action : program) {
    if (action.kind == edit_and_tell || action.kind == edit_in_silence)
      state.values[action.place] = action.value;
    if (action.kind == edit_and_tell) follow_edits();
    if (action.kind == halve_rate) state.lr /= 2;
    if (action.kind == save) saved[place] = state;
    if (action.kind == load) state = saved.at(action.place);
    ++place;
    if (action.kind != step && action.kind != step_and_die) continue;
    follow_edits();
    for (std::size_t i = 0; i < elements; ++i) {
      float sum = 0;
      for (std::int64_t k = 0; k < data.global_batch; ++k)
        sum += gradient_of((state.sample + k) % data.samples, i);
      state.values[i] = state.masters[i] -= state.lr * sum / 4;
    }
    state.sample += data.global_batch;
  }
  return {state.values.begin(), state.values.end()};
}

/// One rank of a job that runs a program. Its place in the program is an extra.
template <class Precision, class Stage>
class Run {
 public:
  using T = typename Precision::Value;

  Run(ddp::World& world, const std::string& directory)
      : world_{&world},
        directory_{directory},
        trainer_{model_, world, ddp::Sgd{.lr = rate}, ddp::SizedBuckets{.bytes = 64}},
        sampler_{world, data},
        checkpoints_{
            {.directory = directory + "/run", .every_steps = 2}, trainer_, sampler_, next_} {}

  std::vector<float> through(const Program& program) {
    checkpoints_.resume();
    while (next_ < program.size()) {
      perform(program[next_++]);
      static_cast<void>(checkpoints_.after_step());
    }
    const std::vector<T> values = trainer_.with_values([&] { return model_.values(); });
    return {values.begin(), values.end()};
  }

 private:
  void perform(const Action& action) {
    const bool is_last_rank = world_->rank() + 1 == world_->size();
    switch (action.kind) {
      case step_and_die:
        if (is_last_rank && world_->generation() == 0) ::kill(::getpid(), SIGKILL);
        return take_step();
      case step:
        return take_step();
      case edit_and_tell:
        edit(action, world_->rank() == 0);
        return trainer_.values_changed();
      case edit_in_silence:
        return edit(action, true);
      case edit_on_last_rank:
        return edit(action, is_last_rank);
      case halve_rate:
        trainer_.optimizer().lr /= 2;
        return;
      case save:
        return trainer_.save(directory_ + "/" + std::to_string(next_ - 1), sampler_);
      case load:
        return trainer_.load(directory_ + "/" + std::to_string(action.place), sampler_);
    }
  }

  void take_step() {
    for (const std::int64_t sample : sampler_.next()) {
      std::vector<T> gradient;
      gradient.reserve(elements);
      for (std::size_t i = 0; i < elements; ++i) gradient.push_back(gradient_of(sample, i));
      trainer_.accumulate(model_.adding(gradient));
    }
    trainer_.step();
  }

  void edit(const Action& action, bool does_this_rank) {
    trainer_.with_values([&] {
      if (does_this_rank) model_.value(action.place / 20)[action.place % 20] = action.value;
    });
  }

  ddp::World* world_;
  std::string directory_;
  test::Tensors<T> model_{{20, elements - 20}, Stage::shards_gradients};
  ddp::Trainer<test::Tensors<T>, ddp::Host, ddp::Sgd, Stage, Precision> trainer_;
  ddp::Sampler sampler_;
  std::size_t next_ = 0;
  ddp::Checkpoints checkpoints_;
};

template <class Precision, class Stage>
void check_programs(std::mt19937& random) {
  for (int round = 0; round < 8; ++round) {
    const test::Scratch scratch;
    const bool has_kill = round % 2 == 1;
    const Program program = make_program(random, has_kill);
    const std::vector<float> expected = run_plainly<typename Precision::Value>(program);
    const test::JobResult job = test::on_processes(
        {.ranks = 2 + random() % 2, .min_ranks = has_kill ? 1 : 0}, [&](ddp::World& world) {
          return Run<Precision, Stage>{world, scratch.path()}.through(program) == expected ? 0 : 3;
        });
    const bool has_mistake = std::ranges::count(program, edit_on_last_rank, &Action::kind) > 0;
    const auto says = [&](const char* text) { return job.errors.find(text) != std::string::npos; };
    const bool is_refused_rightly =
        job.status == 1 && ((has_mistake && says("diverged")) ||
                            (has_kill && Stage::shards_state && says("steps are lost")));
    CHECK_MESSAGE((job.status == 0 || is_refused_rightly), "round ", round, ": ", job.errors);
  }
}

TEST_CASE_TEMPLATE("a program ends with the plain model's result, or with an error", Stage,
                   ddp::Replicated, ddp::Zero1, ddp::Zero2, ddp::Zero3) {
  const test::WatchedDisk disk;
  // NOLINTNEXTLINE(cert-msc32-c, cert-msc51-cpp): a failure must repeat.
  std::mt19937 random{1U + Stage::shards_state + Stage::shards_gradients + Stage::shards_values};
  check_programs<ddp::Fp32, Stage>(random);
  check_programs<ddp::Bf16, Stage>(random);
}

}  // namespace
