// The schedules of a pipeline are complete, and as idle and as large as their papers say.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/testing.hpp"

#include "examples/policies/gpipe.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"

namespace {

using Actions = std::vector<ddp::PipelineAction>;
using Kind = ddp::PipelineAction::Kind;
using Schedule = std::function<Actions(const ddp::PipelineContext&)>;

/// Returns the idle share if the three kinds of pass take one unit of time each.
double idle_share(const Schedule& schedule, const ddp::PipelineContext& context) {
  const std::vector<Actions> all = ddp::detail::checked_schedule(schedule, context);
  const bool is_split =
      std::ssize(all[0]) * context.ranks == 3 * context.micro_batches * context.stages;
  std::vector<std::span<const ddp::PipelineAction>> rest{all.begin(), all.end()};
  std::vector<int> clocks(all.size());
  std::map<std::tuple<Kind, int, std::int64_t>, int> ends;
  while (std::ranges::any_of(rest, [](auto own) { return !own.empty(); })) {
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      if (rest[rank].empty()) continue;
      const auto [kind, stage, micro_batch] = rest[rank].front();
      const int source = stage + (kind == Kind::forward ? -1 : 1);
      if (kind != Kind::weights && source >= 0 && source < context.stages) {
        if (!ends.contains({kind, source, micro_batch})) continue;
        clocks[rank] = std::max(clocks[rank], ends[{kind, source, micro_batch}]);
      }
      ends[{kind, stage, micro_batch}] = clocks[rank] +=
          kind == Kind::backward && !is_split ? 2 : 1;
      rest[rank] = rest[rank].subspan(1);
    }
  }
  return 1 - 3.0 * context.stages * static_cast<double>(context.micro_batches) / context.ranks /
                 std::ranges::max(clocks);
}

/// Returns the most passes whose activations a rank keeps at once.
int most_kept(const Schedule& schedule, const ddp::PipelineContext& context) {
  int most = 0;
  for (const Actions& actions : ddp::detail::checked_schedule(schedule, context)) {
    for (int kept = 0; const ddp::PipelineAction& action : actions) {
      kept += (action.kind == Kind::forward ? 1 : 0) - (action.kind == actions.back().kind ? 1 : 0);
      most = std::max(most, kept);
    }
  }
  return most;
}

/// Returns the error for a `ZeroBubble` on two ranks in which `change` has altered rank 1's list.
std::string fault_of(const std::function<void(Actions&)>& change) {
  return test::error_of([&] {
    const auto list = [&](const ddp::PipelineContext& context) {
      Actions actions = ddp::ZeroBubble::actions(context);
      if (context.rank == 1) change(actions);
      return actions;
    };
    ddp::detail::checked_schedule(list, {0, 2, 2, 3});
  });
}

struct NeedsWholeGroups {
  using Role = ddp::role::Pipelining;
  static Actions actions(ddp::PipelineContext context) {
    context.micro_batches -= context.micro_batches % context.ranks;
    return GPipe::actions(context);
  }
};

}  // namespace

TEST_CASE("the schedules have their published idle shares") {
  for (const auto& [ranks, count] : {std::pair{4, 16}, {2, 6}, {8, 32}}) {
    const auto expected = [&](int units) { return (ranks - 1.0) / (units * count + ranks - 1); };
    const ddp::PipelineContext plain{0, ranks, ranks, count}, twice{0, ranks, 2 * ranks, count};
    CHECK(idle_share(GPipe::actions, plain) == doctest::Approx(expected(1)));
    CHECK(idle_share(ddp::OneForwardOneBackward::actions, plain) == doctest::Approx(expected(1)));
    CHECK(idle_share(ddp::OneForwardOneBackward::actions, twice) == doctest::Approx(expected(2)));
    CHECK(idle_share(ddp::ZeroBubble::actions, plain) == doctest::Approx(expected(3)));
    CHECK(idle_share(ddp::ZeroBubble::actions, twice) == doctest::Approx(expected(6)));
  }
}

TEST_CASE("the activations that a rank keeps do not grow with the micro-batches") {
  CHECK(most_kept(GPipe::actions, {0, 4, 4, 16}) == 16);
  CHECK(most_kept(ddp::OneForwardOneBackward::actions, {0, 4, 4, 161}) == 4);
  CHECK(most_kept(ddp::OneForwardOneBackward::actions, {0, 4, 8, 161}) == 11);
  CHECK(most_kept(ddp::ZeroBubble::actions, {0, 4, 4, 161}) == 4);
  CHECK(most_kept(ddp::ZeroBubble::actions, {0, 4, 8, 161}) == 8);
}

TEST_CASE("the fault of a schedule is named") {
  test::check_mentions(fault_of([](Actions& list) { list.pop_back(); }),
                       {"lacks the weights pass of micro-batch 2 on stage 1"});
  test::check_mentions(fault_of([](Actions& list) { list.push_back(list[0]); }),
                       {"repeats the forward pass of micro-batch 0 on stage 1"});
  test::check_mentions(fault_of([](Actions& list) { list[0].stage = 0; }),
                       {"does not hold that stage"});
  test::check_mentions(fault_of([](Actions& list) { list[0].micro_batch = 3; }),
                       {"does not exist"});
  test::check_mentions(fault_of([](Actions& list) {
                         std::ranges::stable_sort(list, {}, &ddp::PipelineAction::kind);
                       }),
                       {"deadlock: the backward pass of micro-batch 0 on stage 0 waits for",
                        "the forward pass of micro-batch 2 on stage 1 waits for"});
}

TEST_CASE("check_policy tries a schedule on many pipelines") {
  test::on_threads(1, [](ddp::World& world) {
    ddp::testing::check_policy(world, ddp::OneForwardOneBackward{});
    ddp::testing::check_policy(world, ddp::ZeroBubble{});
    ddp::testing::check_policy(world, GPipe{});
    test::check_mentions(
        test::error_of([&] { ddp::testing::check_policy(world, NeedsWholeGroups{}); }),
        {"with 2 pipeline ranks, 2 stages and 1 micro-batches, the schedule lacks"});
  });
}
