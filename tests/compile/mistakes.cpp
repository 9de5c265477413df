// A right program, with mistakes that errors_test.sh switches on one at a time.
#include <array>
#include <cstddef>
#include <list>
#include <span>
#include <string_view>
#include <vector>

#include <ddp/ddp.hpp>

struct Child {
  ddp::Parameter<float> w{{1}};
  void visit_parameters(auto&& visit) { visit("w", w); }
};

struct Model {
  std::vector<float> w, dw;
  std::vector<double> wide;
  std::list<float> scattered;
  Child child;

#if !defined(NO_VISITOR)  // this model has no visitor
  void visit_parameters(auto&& visit) {
    visit("w", w, dw);
    visit("child", child);
#if defined(NO_GRADIENT)  // write visit(name, value, grad)
    visit("x", w);
#elif defined(NOT_CONTIGUOUS)    // needs contiguous numbers
    visit("x", scattered, scattered);
#elif defined(TEMPORARY)         // const or temporary storage
    visit("x", std::vector<float>{}, dw);
#elif defined(TWO_TYPES)         // a value and a gradient of one type
    visit("x", w, wide);
#elif defined(OPTIONS_ON_CHILD)  // options go with
    visit("x", child, ddp::ParameterOptions{});
#elif defined(AMOUNT_OF_DECAY)   // weight_decay is true or false
    visit("x", w, dw, ddp::ParameterOptions{.weight_decay = w.front()});
#endif
  }
#endif
};

struct Optimizer {
#if !defined(NO_ROLE)  // give yours a role
  using Role = ddp::role::Optimizer;
#endif
#if !defined(NO_RATE)  // an optimizer needs a member `double lr`
  double lr = 1;
#endif
#if !defined(NO_STATE_NAMES)  // state_names
  static constexpr std::array<std::string_view, 0> state_names{};
#endif
#if !defined(NO_COEFFICIENTS)  // an optimizer needs `std::array<double, N> coefficients
  static std::array<double, 1> coefficients(const ddp::UpdateContext& c) { return {c.lr}; }
#endif
#if !defined(NO_UPDATE)  // static void update(auto& element)
  DDP_RULE static void update(auto& element) { element.value -= element.grad; }
#endif
};

struct Whole : Optimizer {
#if defined(OTHER_DEVICE)  // must have the communicator's Device
  using Device = int;
#elif !defined(NO_TENSOR_DEVICE)  // says where it computes
  using Device = ddp::Cpu;
#endif
  static void update() {}
  static void update_tensor(auto& /*tensor*/) {}
};

/// It stands in for ddp::TorchOptimizer, which needs libtorch.
struct OfFramework : Whole {
  static void apply_gradients(double /*factor*/) {}
};

struct Communicator {
  using Role = ddp::role::Communicator;
#if !defined(NO_DEVICE)  // a communicator needs `using Device
  using Device = ddp::Cpu;
#endif
#if !defined(NO_ALL_REDUCE)  // all_reduce(std::span<T>)
  static void all_reduce(std::span<float> /*data*/) {}
#endif
#if defined(BAD_REDUCE_BUCKET)  // reduce_bucket must take
  static void reduce_bucket(std::span<float> /*data*/) {}
#endif
#if defined(BAD_AFTER_STEP)  // after_step must take
  static void after_step(bool /*updated*/) {}
#endif
#if !defined(NO_BROADCAST)  // broadcast(std::span<std::byte>, int root)
  static void broadcast(std::span<std::byte> /*data*/, int /*root*/) {}
#endif
};

template <class R>
struct Empty {
  using Role = R;
};

void train(Model& model, ddp::World& world) {
#if defined(UNKNOWN)  // this type is not a policy
  ddp::Trainer trainer{model, world, 0.01};
#elif defined(UNKNOWN_SPELLED)    // this type is not a policy
  ddp::Trainer<Model, ddp::Sampler> trainer{model, world};
#elif defined(REPEATED_ROLE)      // two policies have the same role
  ddp::Trainer trainer{model, world, ddp::Sgd{}, ddp::ClipNorm{}, ddp::AdamW{}};
#elif defined(REPEATED_POLICY)    // two policies have the same role
  ddp::Trainer trainer{model, world, ddp::Sgd{}, ddp::Sgd{}};
#elif defined(REPEATED_VALUE)     // two values for one policy
  ddp::Trainer<Model, ddp::Sgd> trainer{model, world, ddp::Sgd{}, ddp::Sgd{}};
#elif defined(UNLISTED_VALUE)     // Add that policy to Trainer
  ddp::Trainer<Model, ddp::Sgd> trainer{model, world, ddp::ClipNorm{}};
#elif defined(NO_VALUE)           // this policy has no default
  ddp::Trainer<Model, ddp::Schedule> trainer{model, world};
#elif defined(FLOAT_ONLY)         // does not take the type of the gradients
  ddp::Trainer trainer{model, world, Communicator{}, ddp::Fp64{}};
#elif defined(COPIED_HOST)        // use std::move
  ddp::Host host{world};
  ddp::Trainer trainer{model, world, host};
#elif defined(BAD_BUCKETS)        // a bucket policy needs
  ddp::Trainer trainer{model, world, Empty<ddp::role::BucketPolicy>{}};
#elif defined(BAD_SCHEDULE)       // a schedule needs
  ddp::Trainer trainer{model, world, Empty<ddp::role::Schedule>{}};
#elif defined(BAD_CLIPPING)       // a clipping policy needs
  ddp::Trainer trainer{model, world, Empty<ddp::role::Clipping>{}};
#elif defined(BAD_PRECISION)      // a precision needs
  ddp::Trainer trainer{model, world, Empty<ddp::role::Precision>{}};
#elif defined(BAD_OBSERVER)       // an observer needs
  ddp::Trainer trainer{model, world, Empty<ddp::role::Observer>{}};
#elif defined(BAD_SHARDING)       // the sharding must be
  ddp::Trainer trainer{model, world, Empty<ddp::role::Sharding>{}};
#elif defined(BAD_SUMMATION)      // the summation must be
  ddp::Trainer trainer{model, world, Empty<ddp::role::Summation>{}};
#elif defined(BAD_AVERAGING)      // the averaging must be
  ddp::Trainer trainer{model, world, Empty<ddp::role::Averaging>{}};
#elif defined(CLIPPING_AS_GROUP)  // Give other policies to the trainer
  ddp::Trainer trainer{model, world, ddp::ParameterGroups{ddp::Sgd{}, ddp::ClipNorm{}}};
#elif defined(BAD_GROUP)          // an optimizer needs a member `double lr`
  ddp::Trainer trainer{model, world, ddp::ParameterGroups{Empty<ddp::role::Optimizer>{}}};
#elif defined(SHARDED_TORCH)      // a torch::optim optimizer cannot be sharded
  ddp::Trainer trainer{model, world, OfFramework{}, ddp::Zero1{}};
#elif defined(NARROW_TORCH)       // keeps no master weights
  ddp::Trainer trainer{model, world, OfFramework{}, ddp::Bf16{}};
#elif defined OTHER_DEVICE || defined NO_TENSOR_DEVICE
  ddp::Trainer trainer{model, world, Whole{}};
#else
  ddp::Trainer trainer{model, world, Optimizer{}, Communicator{}, ddp::Replicated{}};
#endif
  trainer.step([&](ddp::Backward& pass) {
    pass.ready(model.dw);
#if defined(READY_NONSENSE)  // ready(...) takes gradients
    pass.ready(model.scattered);
#endif
    return ddp::Loss{.sum = 1.0F, .count = model.w.size()};
  });
#if defined(NO_VISIT_STATE)  // a checkpoint cannot hold this type
  trainer.save("run", Communicator{});
#elif defined(CONST_EXTRA)      // cannot load into something const
  const int epoch = 0;
  trainer.load("run", epoch);
#elif defined(TEMPORARY_EXTRA)  // cannot load into a temporary
  trainer.load("run", trainer.steps());
#elif defined(NO_EMA)           // needs the policy ddp::Ema
  trainer.with_average([] {});
#endif
}
