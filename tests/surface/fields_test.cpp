#include "tests/surface/fields.hpp"

#include <array>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/scaling.hpp"
#include "ddp/testing.hpp"

namespace {

namespace scaling = ddp::scaling;
using ddp::Count;
using test::fields;
using Seconds = std::chrono::duration<double>;

struct Empty {
  void visit_parameters(auto&& /*visit*/) {}
};

static_assert(requires(ddp::World& world, const ddp::Mesh& mesh, ddp::Split split, Empty& model,
                       ddp::ParameterView<float> view, const ddp::FinishedStep& step) {
  ddp::Mesh{world, {.tensor = 2}};
  std::array<ddp::World*, 4>{&mesh.world(), &mesh.data(), &mesh.tensor(), &mesh.pipeline()};
  { mesh.holds(mesh.stages() - 1) } -> std::same_as<bool>;
  ddp::Split{mesh, 4, 64} + split == split;
  std::array<std::int64_t, 4>{split.size(), split.offset(), split.whole_size(),
                              view.whole_index(0)};
  std::array<ddp::Mark, 2>{split.along(0), ddp::partial_gradient};
  { view.whole_shape() } -> std::same_as<ddp::Shape>;
  ddp::Trainer{model, mesh, ddp::Sgd{}};
  step.mesh->data();
  ddp::StepEvent::Kind::gather < ddp::StepEvent::Kind::exchange;
});

static_assert(requires(ddp::Trainer<Empty, ddp::ZeroBubble>& trainer, ddp::Forward& pass,
                       ddp::Backward& back, void (*(&forward)(ddp::Forward&))(ddp::Backward&),
                       void (*work)(), ddp::Parameter<float>& weight,
                       const ddp::FinishedStep& step) {
  std::array<ddp::StepReport, 2>{trainer.step(4, forward), trainer.reduce(4, forward)};
  { trainer.evaluate(4, forward) } -> std::same_as<ddp::Loss>;
  std::array<std::int64_t, 2>{pass.stage(), back.micro_batch()};
  std::array<bool, 4>{pass.is_first(), back.is_last(), pass.is_evaluation(), back.puts_off_work()};
  pass.send(weight.value());
  back.receive(weight.grad());
  pass.report({.sum = pass.loss_scale()});
  { pass.use(weight) } -> std::same_as<ddp::ValueGuard>;
  back.later(work);
  ddp::Mark{ddp::tied};
  step.idle_share < 1;
  std::array{ddp::StepEvent::Kind::forward, ddp::StepEvent::Kind::backward,
             ddp::StepEvent::Kind::weights};
  std::array{ddp::PipelineAction::Kind::backward, ddp::PipelineAction::Kind::weights};
  ddp::OneForwardOneBackward::actions({}).front() == ddp::ZeroBubble::actions({}).front();
  requires ddp::PipeliningPolicy<ddp::ZeroBubble>;
  requires std::same_as<ddp::ZeroBubble::Role, ddp::role::Pipelining>;
  requires std::same_as<ddp::OneForwardOneBackward::Role, ddp::role::Pipelining>;
});

TEST_CASE("options keep their order, types and defaults") {
  fields<ddp::PipelineAction>()
      .next<ddp::PipelineAction::Kind>(&ddp::PipelineAction::kind,
                                       ddp::PipelineAction::Kind::forward)
      .next<int>(&ddp::PipelineAction::stage, 0)
      .next<std::int64_t>(&ddp::PipelineAction::micro_batch, 0);
  fields<ddp::PipelineContext>()
      .next<int>(&ddp::PipelineContext::rank, 0)
      .next<int>(&ddp::PipelineContext::ranks, 1)
      .next<int>(&ddp::PipelineContext::stages, 1)
      .next<std::int64_t>(&ddp::PipelineContext::micro_batches, 0);
  fields<ddp::LaunchOptions>()
      .next<Count>(&ddp::LaunchOptions::ranks, 1)
      .next<Seconds>(&ddp::LaunchOptions::timeout, std::chrono::seconds{60})
      .next<Seconds>(&ddp::LaunchOptions::busy_timeout, std::chrono::minutes{30})
      .next<Seconds>(&ddp::LaunchOptions::grace, std::chrono::seconds{2})
      .next<Count>(&ddp::LaunchOptions::max_restarts, 0)
      .next<Count>(&ddp::LaunchOptions::min_ranks, 0)
      .next<Count>(&ddp::LaunchOptions::replacements, 0)
      .next<Seconds>(&ddp::LaunchOptions::start_timeout, Seconds{});
  CHECK(ddp::ParameterOptions{}.weight_decay);
  CHECK(ddp::ParameterOptions{}.lr_scale == 1);
  CHECK(ddp::ParameterOptions{false, 2} ==
        ddp::ParameterOptions{.weight_decay = false, .lr_scale = 2});
  fields<ddp::CheckpointOptions>()
      .next<std::string>(&ddp::CheckpointOptions::directory)
      .next<Count>(&ddp::CheckpointOptions::every_steps, 0)
      .next<Seconds>(&ddp::CheckpointOptions::every_time, std::chrono::minutes{10})
      .next<Count>(&ddp::CheckpointOptions::keep, 3)
      .next<bool>(&ddp::CheckpointOptions::background, true);
  fields<ddp::ExportOptions>()
      .next<std::string>(&ddp::ExportOptions::prefix)
      .next<std::map<std::string, std::string>>(&ddp::ExportOptions::metadata);
  fields<ddp::ImportOptions>()
      .next<std::string>(&ddp::ImportOptions::prefix)
      .next<bool>(&ddp::ImportOptions::allow_missing, false)
      .next<bool>(&ddp::ImportOptions::allow_unused, false)
      .next<std::vector<ddp::ImportOptions::Rename>>(&ddp::ImportOptions::rename)
      .next<std::vector<std::string>>(&ddp::ImportOptions::transpose)
      .next<std::vector<std::string>>(&ddp::ImportOptions::skip);
  fields<ddp::ImportOptions::Rename>()
      .next<std::string>(&ddp::ImportOptions::Rename::from)
      .next<std::string>(&ddp::ImportOptions::Rename::to);
  fields<ddp::SamplerOptions>()
      .next<Count>(&ddp::SamplerOptions::samples, 0)
      .next<Count>(&ddp::SamplerOptions::global_batch, 0)
      .next<Count>(&ddp::SamplerOptions::seed, 0)
      .next<bool>(&ddp::SamplerOptions::shuffle, true)
      .next<bool>(&ddp::SamplerOptions::drop_last, false)
      .next<Count>(&ddp::SamplerOptions::micro_batch, 1);
  fields<ddp::WeightedSet>()
      .next<Count>(&ddp::WeightedSet::samples, 0)
      .next<double>(&ddp::WeightedSet::weight, 1);
  fields<ddp::SampleLocation>()
      .next<std::size_t>(&ddp::SampleLocation::set, 0)
      .next<std::int64_t>(&ddp::SampleLocation::sample, 0);
  fields<ddp::NoiseOptions>()
      .next<Count>(&ddp::NoiseOptions::window, 100)
      .next<Count>(&ddp::NoiseOptions::every_steps, 1)
      .next<std::ostream*>(&ddp::NoiseOptions::log, &std::cerr);
  fields<ddp::Stream>().next<CUstream_st*>(&ddp::Stream::handle, nullptr);
  fields<ddp::BatchControllerOptions>()
      .next<Count>(&ddp::BatchControllerOptions::max_batch, 0)
      .next<ddp::RateRule>(&ddp::BatchControllerOptions::rule, ddp::RateRule::square_root)
      .next<Count>(&ddp::BatchControllerOptions::every_steps, 100);
  fields<ddp::LoaderOptions>()
      .next<Count>(&ddp::LoaderOptions::prefetch, 2)
      .next<Count>(&ddp::LoaderOptions::threads, 1);
  fields<ddp::TokenDatasetOptions>()
      .next<Count>(&ddp::TokenDatasetOptions::length, 0)
      .next<Count>(&ddp::TokenDatasetOptions::stride, 0)
      .next<Count>(&ddp::TokenDatasetOptions::vocabulary, std::int64_t{1} << 31U)
      .next<Count>(&ddp::TokenDatasetOptions::token_bytes, 0);
  fields<ddp::SizedBuckets>()
      .next<std::optional<Count>>(&ddp::SizedBuckets::bytes)
      .next<Count>(&ddp::SizedBuckets::first_bytes, 1 << 20);
  fields<ddp::TunedBuckets>()
      .next<Count>(&ddp::TunedBuckets::steps, 5)
      .next<std::ostream*>(&ddp::TunedBuckets::log, nullptr);
  fields<ddp::ClipNorm>().next<double>(&ddp::ClipNorm::max, 1);
  fields<ddp::MetricsOptions>()
      .next<Count>(&ddp::MetricsOptions::every_steps, 1)
      .next<bool>(&ddp::MetricsOptions::gradient_norms, false);
  fields<ddp::ProgressOptions>()
      .next<Count>(&ddp::ProgressOptions::total_steps, 0)
      .next<std::string>(&ddp::ProgressOptions::unit, "samples")
      .next<std::ostream*>(&ddp::ProgressOptions::log, &std::cout)
      .next<std::optional<bool>>(&ddp::ProgressOptions::in_place);
  fields<ddp::ReplicaCheck>().next<Count>(&ddp::ReplicaCheck::every_steps, 100);
  fields<ddp::StragglerOptions>()
      .next<Count>(&ddp::StragglerOptions::window, 25)
      .next<double>(&ddp::StragglerOptions::tolerance, 0.1)
      .next<std::ostream*>(&ddp::StragglerOptions::log, &std::cerr);
  fields<ddp::TraceOptions>()
      .next<Count>(&ddp::TraceOptions::skip, 0)
      .next<Count>(&ddp::TraceOptions::steps, 20);
  fields<ddp::Adam>()
      .next<double>(&ddp::Adam::lr, 1e-3)
      .next<double>(&ddp::Adam::beta1, 0.9)
      .next<double>(&ddp::Adam::beta2, 0.999)
      .next<double>(&ddp::Adam::eps, 1e-8)
      .next<double>(&ddp::Adam::weight_decay, 0);
  fields<ddp::AdamW>()
      .next<double>(&ddp::AdamW::lr, 1e-3)
      .next<double>(&ddp::AdamW::beta1, 0.9)
      .next<double>(&ddp::AdamW::beta2, 0.999)
      .next<double>(&ddp::AdamW::eps, 1e-8)
      .next<double>(&ddp::AdamW::weight_decay, 0.01);
  fields<ddp::Sgd>()
      .next<double>(&ddp::Sgd::lr, 1e-3)
      .next<double>(&ddp::Sgd::momentum, 0)
      .next<bool>(&ddp::Sgd::nesterov, false)
      .next<double>(&ddp::Sgd::weight_decay, 0);
  fields<ddp::LossScaling>()
      .next<double>(&ddp::LossScaling::initial_scale, 1)
      .next<Count>(&ddp::LossScaling::growth_interval, 0);
  fields<ddp::Fp16>()
      .next<double>(&ddp::Fp16::initial_scale, 65'536)
      .next<Count>(&ddp::Fp16::growth_interval, 2000);
  fields<ddp::LinearScaling>()
      .next<Count>(&ddp::LinearScaling::batch, 0)
      .next<Count>(&ddp::LinearScaling::base_batch, 0)
      .next<Count>(&ddp::LinearScaling::warmup_steps, 0);
  fields<ddp::SquareRootScaling>()
      .next<Count>(&ddp::SquareRootScaling::batch, 0)
      .next<Count>(&ddp::SquareRootScaling::base_batch, 0)
      .next<Count>(&ddp::SquareRootScaling::warmup_steps, 0);
  fields<ddp::Warmup>().next<Count>(&ddp::Warmup::steps, 0);
  fields<ddp::Cosine>()
      .next<Count>(&ddp::Cosine::warmup_steps, 0)
      .next<Count>(&ddp::Cosine::total_steps, 0)
      .next<double>(&ddp::Cosine::final_factor, 0);
  fields<ddp::Reproducible>().next<std::optional<Count>>(&ddp::Reproducible::exponent);
  fields<ddp::Loss>()
      .next<double>(&ddp::Loss::sum, 0)
      .next<ddp::FractionalCount>(&ddp::Loss::count, 0);
  fields<ddp::testing::CheckOptions>().next<bool>(&ddp::testing::CheckOptions::lossy, false);
}

TEST_CASE("reports and contexts keep their fields") {
  fields<ddp::CheckpointReport>()
      .next<bool>(&ddp::CheckpointReport::saved, false)
      .next<bool>(&ddp::CheckpointReport::should_stop, false);
  fields<ddp::ImportReport>()
      .next<std::vector<std::string>>(&ddp::ImportReport::missing)
      .next<std::vector<std::string>>(&ddp::ImportReport::unused)
      .next<std::vector<std::string>>(&ddp::ImportReport::skipped);
  fields<ddp::WeightsInfo>()
      .next<std::map<std::string, ddp::WeightsInfo::Tensor>>(&ddp::WeightsInfo::tensors)
      .next<std::map<std::string, std::string>>(&ddp::WeightsInfo::metadata);
  fields<ddp::WeightsInfo::Tensor>()
      .next<std::string>(&ddp::WeightsInfo::Tensor::dtype)
      .next<std::vector<std::int64_t>>(&ddp::WeightsInfo::Tensor::shape);
  fields<ddp::MicroBatch>()
      .next<std::vector<std::int64_t>>(&ddp::MicroBatch::ids)
      .next<std::int64_t>(&ddp::MicroBatch::index, 0);
  fields<ddp::NoiseReport>()
      .next<double>(&ddp::NoiseReport::critical_batch, 0)
      .next<double>(&ddp::NoiseReport::batch, 0);
  fields<ddp::StepEvent>()
      .next<ddp::StepEvent::Kind>(&ddp::StepEvent::kind, ddp::StepEvent::Kind::compute)
      .next<std::chrono::steady_clock::time_point>(&ddp::StepEvent::start)
      .next<std::chrono::steady_clock::time_point>(&ddp::StepEvent::end)
      .next<std::size_t>(&ddp::StepEvent::bucket, 0)
      .next<std::int64_t>(&ddp::StepEvent::bytes, 0)
      .next<std::span<const std::string_view>>(&ddp::StepEvent::names)
      .next<int>(&ddp::StepEvent::stage, 0)
      .next<std::int64_t>(&ddp::StepEvent::micro_batch, 0);
  fields<ddp::StepReport>()
      .next<double>(&ddp::StepReport::loss, 0)
      .next<double>(&ddp::StepReport::count, 0)
      .next<double>(&ddp::StepReport::grad_norm, 0)
      .next<double>(&ddp::StepReport::lr, 0)
      .next<double>(&ddp::StepReport::loss_scale, 1)
      .next<bool>(&ddp::StepReport::updated, false);
  fields<ddp::StepTimes>()
      .next<Seconds>(&ddp::StepTimes::outside)
      .next<Seconds>(&ddp::StepTimes::compute)
      .next<Seconds>(&ddp::StepTimes::waiting)
      .next<Seconds>(&ddp::StepTimes::update);
  fields<ddp::StepNeeds>()
      .next<bool>(&ddp::StepNeeds::first_gradient, false)
      .next<bool>(&ddp::StepNeeds::events, false)
      .next<bool>(&ddp::StepNeeds::gradient_norms, false);
  fields<ddp::TensorNorm>()
      .next<std::string_view>(&ddp::TensorNorm::name)
      .next<double>(&ddp::TensorNorm::norm, 0);
  fields<ddp::FirstGradient>()
      .next<double>(&ddp::FirstGradient::count, 0)
      .next<double>(&ddp::FirstGradient::norm, 0);
  fields<ddp::TensorChecksum>()
      .next<std::string_view>(&ddp::TensorChecksum::name)
      .next<std::uint32_t>(&ddp::TensorChecksum::crc32c, 0);
  fields<ddp::WholeTensor<float, 1, 2>>()
      .next<std::string_view>(&ddp::WholeTensor<float, 1, 2>::name)
      .next<ddp::Shape>(&ddp::WholeTensor<float, 1, 2>::shape)
      .next<ddp::Order>(&ddp::WholeTensor<float, 1, 2>::order, ddp::Order::row_major)
      .next<std::span<float>>(&ddp::WholeTensor<float, 1, 2>::value)
      .next<std::span<float>>(&ddp::WholeTensor<float, 1, 2>::grad)
      .next<std::array<std::span<float>, 1>>(&ddp::WholeTensor<float, 1, 2>::state)
      .next<std::array<double, 2>>(&ddp::WholeTensor<float, 1, 2>::coefficients)
      .next<ddp::Stream>(&ddp::WholeTensor<float, 1, 2>::stream);
  fields<ddp::UpdateContext>()
      .next<std::int64_t>(&ddp::UpdateContext::step, 1)
      .next<double>(&ddp::UpdateContext::lr, 0)
      .next<bool>(&ddp::UpdateContext::weight_decay, true);
  fields<ddp::TokenBatch>()
      .next<std::int64_t>(&ddp::TokenBatch::length, 1)
      .next<std::vector<std::int32_t>>(&ddp::TokenBatch::inputs)
      .next<std::vector<std::int32_t>>(&ddp::TokenBatch::targets);
  fields<ddp::ParameterView<float>>()
      .next<std::string_view>(&ddp::ParameterView<float>::name)
      .next<ddp::Shape>(&ddp::ParameterView<float>::shape)
      .next<ddp::Order>(&ddp::ParameterView<float>::order, ddp::Order::row_major)
      .next<std::span<float>>(&ddp::ParameterView<float>::value)
      .next<std::span<float>>(&ddp::ParameterView<float>::grad)
      .next<ddp::ParameterOptions>(&ddp::ParameterView<float>::options)
      .next<std::optional<ddp::Mark>>(&ddp::ParameterView<float>::mark);
  fields<ddp::MeshOptions>()
      .next<Count>(&ddp::MeshOptions::tensor, 1)
      .next<Count>(&ddp::MeshOptions::pipeline, 1)
      .next<Count>(&ddp::MeshOptions::stages, 0);
  fields<ddp::BufferView<int>>()
      .next<std::string_view>(&ddp::BufferView<int>::name)
      .next<ddp::Shape>(&ddp::BufferView<int>::shape)
      .next<ddp::Order>(&ddp::BufferView<int>::order, ddp::Order::row_major)
      .next<std::span<int>>(&ddp::BufferView<int>::value);
  fields<ddp::ReductionCost>()
      .next<Seconds>(&ddp::ReductionCost::latency)
      .next<double>(&ddp::ReductionCost::bandwidth, 0);
  fields<ddp::BucketContext>()
      .next<std::span<const ddp::BucketContext::Gradient>>(&ddp::BucketContext::gradients)
      .next<std::optional<ddp::ReductionCost>>(&ddp::BucketContext::cost)
      .next<bool>(&ddp::BucketContext::frees_buckets, false);
  fields<ddp::BucketContext::Gradient>()
      .next<std::string_view>(&ddp::BucketContext::Gradient::name)
      .next<std::int64_t>(&ddp::BucketContext::Gradient::bytes, 0)
      .next<std::int64_t>(&ddp::BucketContext::Gradient::wire_bytes, 0)
      .next<Seconds>(&ddp::BucketContext::Gradient::ready);
  fields<ddp::Straggler>()
      .next<int>(&ddp::Straggler::rank, 0)
      .next<ddp::Straggler::Cause>(&ddp::Straggler::cause, ddp::Straggler::Cause::compute)
      .next<Seconds>(&ddp::Straggler::delay)
      .next<std::optional<int>>(&ddp::Straggler::stage);
  fields<ddp::StragglerReport>()
      .next<std::vector<ddp::StepTimes>>(&ddp::StragglerReport::ranks)
      .next<std::optional<ddp::Straggler>>(&ddp::StragglerReport::straggler);
  fields<ddp::GradientBucket<float>>()
      .next<std::size_t>(&ddp::GradientBucket<float>::index, 0)
      .next<std::span<float>>(&ddp::GradientBucket<float>::gradients)
      .next<ddp::Stream>(&ddp::GradientBucket<float>::stream)
      .next<int>(&ddp::GradientBucket<float>::layout, 0)
      .next<float>(&ddp::GradientBucket<float>::loss_scale, 1)
      .next<std::span<const std::string_view>>(&ddp::GradientBucket<float>::names);
  fields<ddp::MemoryReport>()
      .next<std::int64_t>(&ddp::MemoryReport::values, 0)
      .next<std::int64_t>(&ddp::MemoryReport::gradients, 0)
      .next<std::int64_t>(&ddp::MemoryReport::master_weights, 0)
      .next<std::int64_t>(&ddp::MemoryReport::optimizer_state, 0)
      .next<std::int64_t>(&ddp::MemoryReport::accumulator, 0)
      .next<std::int64_t>(&ddp::MemoryReport::in_flight, 0)
      .next<std::int64_t>(&ddp::MemoryReport::average, 0)
      .next<std::int64_t>(&ddp::MemoryReport::copies, 0);
  fields<ddp::Replicated>().next<Count>(&ddp::Replicated::copies, 2);
  fields<ddp::Zero1>()
      .next<Count>(&ddp::Zero1::copies, 2)
      .next<bool>(&ddp::Zero1::overlap_gather, false);
  fields<ddp::Zero2>()
      .next<Count>(&ddp::Zero2::copies, 2)
      .next<bool>(&ddp::Zero2::overlap_gather, false);
  fields<ddp::Zero3>().next<Count>(&ddp::Zero3::copies, 2);
}

TEST_CASE("the planner's descriptions keep their fields") {
  fields<scaling::Gpu>()
      .next<double>(&scaling::Gpu::memory, 0)
      .next<double>(&scaling::Gpu::memory_bandwidth, 0)
      .next<double>(&scaling::Gpu::flops, 0)
      .next<std::string_view>(&scaling::Gpu::source);
  fields<scaling::Link>()
      .next<Seconds>(&scaling::Link::latency)
      .next<double>(&scaling::Link::bandwidth, 0)
      .next<std::string_view>(&scaling::Link::source);
  fields<scaling::Network>()
      .next<scaling::Link>(&scaling::Network::within)
      .next<scaling::Link>(&scaling::Network::between)
      .next<Count>(&scaling::Network::ranks_per_node, 8)
      .next<scaling::Collectives>(&scaling::Network::collectives, scaling::Collectives::nccl);
  fields<scaling::Cluster>()
      .next<scaling::Gpu>(&scaling::Cluster::gpu)
      .next<scaling::Network>(&scaling::Cluster::network);
  fields<scaling::BytesPerParameter>()
      .next<double>(&scaling::BytesPerParameter::value, 2)
      .next<double>(&scaling::BytesPerParameter::gradient, 2)
      .next<double>(&scaling::BytesPerParameter::optimizer, 12);
  fields<scaling::Job>()
      .next<ddp::FractionalCount>(&scaling::Job::parameters, 0)
      .next<scaling::BytesPerParameter>(&scaling::Job::bytes)
      .next<scaling::Stage>(&scaling::Job::stage, scaling::Stage::replicated)
      .next<ddp::FractionalCount>(&scaling::Job::tokens, 8192)
      .next<Count>(&scaling::Job::micro_batches, 1)
      .next<double>(&scaling::Job::utilization, 0.4)
      .next<ddp::SizedBuckets>(&scaling::Job::buckets)
      .next<Count>(&scaling::Job::tensors, 0)
      .next<std::optional<Seconds>>(&scaling::Job::forward)
      .next<std::optional<Seconds>>(&scaling::Job::backward)
      .next<std::optional<Seconds>>(&scaling::Job::update)
      .next<Count>(&scaling::Job::tensor, 1)
      .next<Count>(&scaling::Job::layers, 0)
      .next<Count>(&scaling::Job::width, 0)
      .next<Count>(&scaling::Job::pipeline, 1)
      .next<Count>(&scaling::Job::stages, 0)
      .next<scaling::Pipelining>(&scaling::Job::schedule,
                                 scaling::Pipelining::one_forward_one_backward)
      .next<ddp::FractionalCount>(&scaling::Job::tied, 0)
      .next<double>(&scaling::Job::activations, 17);
  fields<scaling::Prediction>()
      .next<Seconds>(&scaling::Prediction::compute)
      .next<Seconds>(&scaling::Prediction::update)
      .next<Seconds>(&scaling::Prediction::exposed)
      .next<Seconds>(&scaling::Prediction::bubble);
  fields<scaling::Proposal>()
      .next<scaling::Job>(&scaling::Proposal::job)
      .next<Count>(&scaling::Proposal::data, 1)
      .next<double>(&scaling::Proposal::memory, 0)
      .next<scaling::Prediction>(&scaling::Proposal::time);
}

}  // namespace
