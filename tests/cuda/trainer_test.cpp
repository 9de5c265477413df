// What a trainer does only on CUDA. All else is in tests/trainer, which also runs here.
#include <algorithm>
#include <atomic>
#include <memory>
#include <ranges>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/device/cuda/nvtx_range.hpp"
#include "ddp/testing.hpp"

#include "examples/policies/lion.hpp"
#include "tests/cuda/platform.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/fit.hpp"
#include "tests/support/inline_model.hpp"
#include "tests/support/noise.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using Floats = std::vector<float>;
using Model = test::Tensors<>;
using test::check_mentions;
using test::error_of;

template <class M, class C = test::Communicator>
using Trainer = ddp::Trainer<M, C, ddp::ClipNorm>;

struct Parameters {
  std::vector<ddp::Parameter<float>> all;
  void visit_parameters(auto&& visit) { visit("w", all); }
};

/// The weights after five steps, and the norms. Its closure only enqueues, on `stream`.
template <class C>
std::vector<double> train(ddp::World& world, cudaStream_t stream) {
  Parameters model;
  for (const int size : {700, 3, 9000}) model.all.emplace_back(ddp::Shape{size});
  Trainer<Parameters, C> trainer{model, world, ddp::Stream{stream}, ddp::SizedBuckets{.bytes = 1}};
  std::vector<double> results;
  while (trainer.steps() < 5) {
    const ddp::StepReport report = trainer.step([&](ddp::Backward& pass) {
      for (ddp::Parameter<float>& tensor : model.all | std::views::reverse) {
        const Floats gradient =
            test::noise(10 * trainer.steps() + world.rank(), tensor.grad().size());
        if (stream == nullptr) {
          std::ranges::copy(gradient, tensor.grad().begin());
        } else {
          test::write(tensor.grad(), gradient, stream);
        }
        pass.ready(tensor);
      }
      return ddp::Loss{.count = 1};
    });
    results.push_back(report.grad_norm);
  }
  for (ddp::Parameter<float>& tensor : model.all) {
    for (const float x : test::read(tensor.value())) results.push_back(x);  // On another stream.
  }
  return results;
}

TEST_CASE("on its own stream, a run has the bits of one on the CPU, given exact sums") {
  for (const int ranks : {1, 2, 3}) {
    test::on_threads(ranks, [](ddp::World& world) {
      const ddp::detail::OwnedStream stream = test::make_stream();
      const std::vector<double> on_gpu = train<test::Communicator>(world, stream.get());
      CHECK(test::same_bits(on_gpu, train<ddp::Host>(world, nullptr)));
    });
  }
}

TEST_CASE("W ranks match one rank with the large batch, and each other bit for bit") {
  test::check_equivalence<test::Communicator>({2, 3});
}

TEST_CASE("Nccl conforms") {
  if (!test::can_run_nccl(2)) return;
  test::on_threads(2, [](ddp::World& world) {
    const auto make = [&] { return test::Communicator{world}; };
    CHECK(error_of([&] { ddp::testing::check_policy(world, make); }) == "no error");
  });
}

TEST_CASE("Lion conforms on a GPU") {
  test::on_threads(2, [](ddp::World& world) {
    CHECK(error_of([&] { ddp::testing::check_policy<test::Communicator>(world, Lion{}); }) ==
          "no error");
  });
}

/// Writes its gradient on a stream of its own, as libtorch may.
class Framework final : private ddp::detail::FrameworkHook {
 public:
  void visit_parameters(auto&& visit) {
    ddp::detail::ParameterMemory& memory = ddp::detail::ParameterAccess::memory(w);
    const ddp::detail::Storage<float> value{.data = memory.value.as<float>().data(),
                                            .shape = w.shape()};
    ddp::detail::Storage<float> grad = value;
    grad.data = memory.grad.as<float>().data();
    visit("w", ddp::detail::VisitedParameter<float>{value, grad, {}, &memory, this});
  }

  void overwrite(const Floats& values) { test::write(w.value(), values, stream_.get()); }
  Floats read() { return test::read(w.value(), stream_.get()); }

  /// A closure sets it, as a second backward pass would.
  Floats late;
  Parameters storage{{ddp::Parameter<float>{{2}}}};
  ddp::Parameter<float>& w = storage.all.front();  // NOLINT(*-ref-data-members)

 private:
  void rebind(std::weak_ptr<const void> /*trainer*/) override {}
  bool is_frozen() override { return false; }
  [[nodiscard]] bool has_late_gradients() const override { return !late.empty(); }
  void run_on_stream(OnStream on_stream, ddp::detail::FunctionRef<void()> task) override {
    on_stream(stream_.get(), task);
  }

  void run_closure(ddp::Backward& pass, Seed /*seed*/, OnStream on_stream,
                   ddp::detail::FunctionRef<void()> closure) override {
    const Floats gradient = late.empty() ? Floats{1, 2} : std::exchange(late, {});
    closure();
    const std::span<float> target = w.grad();
    on_stream(stream_.get(), [&] { test::write(target, gradient, stream_.get()); });
    pass.ready(w);
  }

  ddp::detail::OwnedStream stream_ = test::make_stream();
};

TEST_CASE("a framework's stream comes after the zeroing, and before a reduction or a broadcast") {
  test::on_threads(2, [](ddp::World& world) {
    Framework model;
    // A framework's tensors are on the GPU before they have a trainer.
    {
      const Trainer<Parameters> first{model.storage, world};
    }
    ddp::Trainer<Framework, test::Communicator, ddp::Sgd> trainer{model, world, ddp::Sgd{.lr = 1}};
    for (int i = 0; i < 2; ++i)
      trainer.step([](ddp::Backward& /*pass*/) { return ddp::Loss{.count = 1}; });
    CHECK(test::read(model.w.value()) == Floats{-2, -4});
    model.overwrite(Floats(2, static_cast<float>(world.rank() + 7)));
    trainer.values_changed();
    CHECK(test::read(model.w.value()) == Floats{7, 7});
  });
}

TEST_CASE_TEMPLATE(
    "a framework's stream comes after a gather, and its late gradients are summed too", Stage,
    ddp::Zero1, ddp::Zero3) {
  test::on_threads(2, [](ddp::World& world) {
    Framework model;
    {
      const Trainer<Parameters> first{model.storage, world};
    }
    ddp::Trainer<Framework, test::Communicator, ddp::Sgd, Stage> trainer{model, world,
                                                                         ddp::Sgd{.lr = 1}};
    for (const float steps : {0.0F, 1.0F, 2.0F}) {
      trainer.step([&](ddp::Backward& pass) {
        const ddp::ValueGuard guard = pass.use(model.w);
        CHECK(model.read() == Floats{-11 * steps, -22 * steps});
        model.late = {10, 20};
        return ddp::Loss{.count = 1};
      });
    }
  });
}

/// Tells of the bucket that it was last given.
struct Spy : test::Communicator {
  using test::Communicator::Communicator;

  void reduce_bucket(const ddp::GradientBucket<float>& bucket) {
    test::all_reduce(*this, bucket);
    cudaStreamGetPriority(bucket.stream.handle, &priority);
    const Floats sums = test::read(bucket.gradients, bucket.stream.handle);
    *first_sum = sums.front();
  }

  int priority = 0;
  std::unique_ptr<std::atomic<float>> first_sum = std::make_unique<std::atomic<float>>(0);
};

TEST_CASE("a bucket's sum is complete while the closure runs, on a stream of high priority") {
  test::on_threads(2, [](ddp::World& world) {
    Model model{{1, 1}};
    Trainer<Model, Spy> trainer{model, world, ddp::SizedBuckets{.bytes = 1}};
    trainer.step([&](ddp::Backward& pass) {
      test::write(model.grad(1), {3});
      pass.ready(model.grad(1));
      while (*trainer.communicator().first_sum != 6) std::this_thread::yield();
      return ddp::Loss{.count = 1};
    });
    CHECK(trainer.communicator().priority < 0);
  });
}

TEST_CASE("a closure's own collective needs one place among the buckets of its ranks") {
  if (!test::can_run_nccl(2)) return;
  test::check_all_throw(2,
                        [](ddp::World& world) {
                          Parameters model{{ddp::Parameter<float>{{2}}}};
                          ddp::Nccl peers{world};
                          const test::Array<float> statistics{1};
                          ddp::Trainer<Parameters, ddp::Nccl> trainer{model, world};
                          trainer.step([&](ddp::Backward& pass) {
                            if (world.rank() == 0) pass.ready(model.all.front());
                            peers.all_reduce(statistics.view());
                            return ddp::Loss{.count = 1};
                          });
                        },
                        {"NCCL needs one order of collectives",
                         "follows 1 of the trainer's on rank 0 and 0 on rank 1"});
}

TEST_CASE("storage on the wrong device is refused by name") {
  test::on_threads(1, [](ddp::World& world) {
    Floats on_host(2);
    const test::Array<float> on_gpu{2};
    test::InlineModel model{[&](auto& visit) { visit("w", on_gpu.view(), on_host); }};
    check_mentions(error_of([&] { Trainer<decltype(model)>{model, world}; }),
                   {"'w' or its gradient is on the host"});
  });
  test::check_all_throw(1,
                        [](ddp::World& world) {
                          Model model{{1, 1}};
                          Trainer<Model, ddp::Host>{model, world};
                        },
                        {"'1.w' is on a GPU", "use ddp::Nccl"});
  test::check_all_throw(1,
                        [](ddp::World& world) {
                          Model model{{1}};
                          Trainer<Model, ddp::Host>{model, world,
                                                    ddp::Stream{test::make_stream().get()}};
                        },
                        {"a ddp::Stream needs a communicator for CUDA"});
}

TEST_CASE("storage that was allocated before the rank's GPU was selected is refused by name") {
  if (!test::can_run_nccl(2)) return;
  test::check_all_throw(2,
                        [](ddp::World& world) {
                          ddp::detail::use_gpu(0);
                          Model model{{1, 1}};
                          Trainer<Model>{model, world};
                        },
                        {"'1.w' is on GPU 0, but this rank's is GPU 1", "select_gpu"});
}

TEST_CASE("a buffer may stay on the host") {
  test::on_threads(2, [](ddp::World& world) {
    ddp::Parameter<float> w{{1}};
    int seen = 5 + world.rank();
    test::InlineModel model{[&](auto& visit) {
      visit("w", w);
      visit("seen", ddp::buffer(seen));
    }};
    const Trainer<decltype(model)> trainer{model, world};
    CHECK(seen == 5);
  });
}

TEST_CASE("a parameter follows its trainer to a GPU and back, and is assigned across devices") {
  test::on_threads(1, [](ddp::World& world) {
    Parameters model{{ddp::Parameter<float>{{1}}}};
    ddp::Parameter<float>& w = model.all.front();
    ddp::Parameter<float> on_host{{1}};
    on_host.value()[0] = 7;
    Trainer<Parameters>{model, world}.step();
    w = on_host;
    const ddp::Parameter<float> copy = w;
    CHECK(ddp::detail::gpu_holding(copy.value().data(), 0) == 0);
    test::write(w.value(), {8});
    on_host = w;
    CHECK(on_host.value()[0] == 8);
    Trainer<Parameters, ddp::Host>{model, world}.step();
    CHECK(w.value()[0] == 8);
    CHECK(test::read(copy.value()) == Floats{7});
  });
}

TEST_CASE("a loader's function runs on the rank's GPU") {
  if (!test::can_run_nccl(2)) return;
  test::on_threads(2, [](ddp::World& world) {
    const int gpu = ddp::select_gpu(world);
    ddp::Sampler sampler{world, {.samples = 2, .global_batch = 2}};
    ddp::Loader loader{sampler, [](const auto& /*ids*/) { return ddp::detail::current_gpu(); }};
    CHECK(gpu == world.rank());
    CHECK(loader.next() == gpu);
  });
}

#if __has_include(<nvtx3/nvToolsExt.h>)

std::vector<std::string>& nvtx_ranges() {
  thread_local std::vector<std::string> names;
  return names;
}

/// What a profiler does to hear of NVTX ranges.
// NOLINTNEXTLINE(*-throwing-static-initialization): if it throws, the tests should abort.
[[maybe_unused]] const bool hears_of_ranges = [] {
  InitializeInjectionNvtx2_fnptr = [](NvtxGetExportTableFunc_t table_for) {
    NvtxFunctionTable table = nullptr;
    unsigned size = 0;
    static_cast<const NvtxExportTableCallbacks*>(table_for(NVTX_ETID_CALLBACKS))
        ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
    *table[NVTX_CBID_CORE_RangePushA] =
        reinterpret_cast<NvtxFunctionPointer>(+[](const char* name) {
          nvtx_ranges().emplace_back(name);
          return 0;
        });
    return 1;
  };
  nvtxMarkA("NVTX starts here, before there are threads");
  return true;
}();

TEST_CASE("a profiler sees the stages of a step") {
  test::on_threads(1, [](ddp::World& world) {
    Model model{{1, 1}};
    Trainer<Model> trainer{model, world};
    for (int full_check = 0; full_check < 2; ++full_check) trainer.step();
    nvtx_ranges().clear();
    trainer.step(model.adding({1, 1}));
    nvtx_ranges().erase(std::unique(nvtx_ranges().begin(), nvtx_ranges().end()),
                        nvtx_ranges().end());
    CHECK(nvtx_ranges() == std::vector<std::string>{"ddp::zero", "ddp::pack", "ddp::norm",
                                                    "ddp::update", "ddp::wait"});
  });
}

#else

TEST_CASE("a profiler sees the stages of a step") { MESSAGE("skipped: NVTX is not installed"); }

#endif

}  // namespace
