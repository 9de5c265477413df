// Trains a GPT on a text across processes. Run it with --help for the flags.
#include <unistd.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <iomanip>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <ddp/ddp.hpp>

#include "examples/gpt/batch.hpp"
#include "examples/gpt/corpus.hpp"
#include "examples/gpt/flags.hpp"
#include "examples/gpt/generate.hpp"
#include "examples/gpt/model.hpp"
#include "examples/gpt/printable.hpp"
#include "examples/gpt/progress.hpp"
#include "examples/gpt/recipe.hpp"

namespace gpt {
namespace {

void train(Gpt& model, const Corpus& corpus, const Flags& flags, ddp::World& world) {
  ddp::Trainer trainer{model, world, recipe::optimizer(flags.lr), recipe::clipping,
                       recipe::schedule(flags.steps)};
  ddp::Sampler sampler{
      world,
      {.samples = corpus.training_samples(), .global_batch = flags.batch, .seed = flags.seed}};
  Progress progress{flags.steps, std::cout, ::isatty(STDOUT_FILENO) == 1};

  while (trainer.steps() < flags.steps) {
    const Batch batch = corpus.training_batch(sampler.next());
    const ddp::StepReport report =
        trainer.step([&](ddp::Backward& pass) { return model.backward(batch, pass); });
    if (report.updated && world.rank() == 0) progress.show(trainer.steps(), report);
  }
}

/// The ranks share the windows, and add sums and counts, so no token is padded or counted twice.
double validation_loss(Gpt& model, const Corpus& corpus, ddp::World& world) {
  ddp::Loss own;
  for (std::int64_t i = world.rank(); i < corpus.held_out_windows(); i += world.size()) {
    const ddp::Loss loss = model.loss(corpus.held_out_window(i));
    own.sum += loss.sum;
    own.count += loss.count;
  }
  const double total = world.sum(own.sum);
  return total / world.sum(own.count);
}

void run_rank(const Corpus& corpus, const Flags& flags, ddp::World& world) {
  const auto seed = static_cast<std::uint64_t>(flags.seed);
  Gpt model{flags.sizes, seed};
  train(model, corpus, flags, world);

  const double loss = validation_loss(model, corpus, world);
  if (!std::isfinite(loss)) throw std::runtime_error{"training has diverged; try a lower --lr"};
  if (world.rank() != 0) return;
  std::cout << "validation loss " << std::fixed << std::setprecision(4) << loss << '\n'
            << std::flush;
  if (flags.sample == 0) return;
  const auto sample = generate(model, corpus.held_out_window(0).inputs, flags.sample, seed);
  std::cout << '\n' << printable(corpus.decode(sample)) << '\n';
}

/// `bazel run` starts a program in its own folder, and says where the user stood. The build puts
/// the project's text beside the program.
std::filesystem::path data_file(const Flags& flags) {
  if (flags.data.empty()) {
    return std::filesystem::read_symlink("/proc/self/exe").replace_filename("project_text.txt");
  }
  const char* origin = std::getenv("BUILD_WORKING_DIRECTORY");  // NOLINT(concurrency-mt-unsafe)
  return origin != nullptr ? origin / flags.data : flags.data;
}

/// Refuses sizes that would end in the kernel killing a rank.
void require_memory(const Flags& flags) {
  const double machine =
      static_cast<double>(::sysconf(_SC_PHYS_PAGES)) * static_cast<double>(::sysconf(_SC_PAGESIZE));
  const double needed = flags.sizes.training_bytes(flags.ranks, flags.batch);
  if (needed <= machine) return;
  throw UsageError{"these sizes need about " + std::to_string(std::llround(needed / 1e9)) +
                   " GB of memory, and this machine has " +
                   std::to_string(std::llround(machine / 1e9)) + " GB"};
}

int run(Flags flags) {
  if (flags.help) {
    std::cout << help_text();
    return EXIT_SUCCESS;
  }
  const Corpus corpus{data_file(flags), flags.sizes.context};
  flags.sizes.vocabulary = corpus.vocabulary();
  require_memory(flags);
  std::cout << "training " << flags.sizes.parameters() << " parameters on " << corpus.size()
            << " bytes of text (" << corpus.vocabulary() << " distinct), on " << flags.ranks
            << (flags.ranks == 1 ? " rank\n" : " ranks\n");
  return ddp::launch(flags.ranks, [&](ddp::World& world) { run_rank(corpus, flags, world); });
}

}  // namespace
}  // namespace gpt

int main(int argc, char** argv) {
  try {
    return gpt::run(gpt::parse_flags(std::vector<std::string_view>(argv + 1, argv + argc)));
  } catch (const gpt::UsageError& error) {
    std::cerr << "train: " << error.what() << '\n';
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "train: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
