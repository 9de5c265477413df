// Ranks that wait for each other, and threads that share a communicator.
#include <chrono>
#include <future>
#include <string>
#include <thread>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using namespace std::chrono_literals;
using test::check_mentions;
using test::error_of;

/// Each job takes five seconds, so they run side by side.
std::future<std::string> start_job(int ranks, const test::Rank& body) {
  return std::async(std::launch::async,
                    [=] { return error_of([&] { test::on_threads(ranks, body); }); });
}

void both_send_first(ddp::World& world) {
  ddp::Host communicator{world};
  std::vector<char> data(40'000'000);
  if (world.rank() == 2) return;
  communicator.send(data, 1 - world.rank());
  communicator.receive(data, 1 - world.rank());
}

void call_groups_in_opposite_orders(ddp::World& world) {
  ddp::World first = world.split(0);
  ddp::World second = world.split(0);
  (world.rank() == 0 ? first : second).barrier();
  (world.rank() == 0 ? second : first).barrier();
}

void sum_while_a_peer_waits_in_ready(ddp::World& world) {
  test::Tensors model{{1, 1, 1, 1, 1}, /*only_parameters=*/true};
  ddp::Trainer<test::Tensors<>, ddp::Sgd, ddp::Zero2> trainer{model, world,
                                                              ddp::SizedBuckets{.bytes = 1}};
  trainer.step([&](ddp::Backward& pass) {
    if (world.rank() == 0) static_cast<void>(world.sum(1));
    return model.adding({1, 1, 1, 1, 1})(pass);
  });
}

/// This is no deadlock: the rank's own thread will come.
void receive_on_a_helper_thread(ddp::World& world) {
  ddp::Host in{world};
  ddp::Host out{world};
  std::vector<int> data(1);
  ddp::Host& own = world.rank() == 0 ? in : out;
  ddp::Host& other = world.rank() == 0 ? out : in;
  auto received = std::async(std::launch::async, [&] { own.receive(data, 1 - world.rank()); });
  std::this_thread::sleep_for(6s);
  other.send(std::vector{1}, 1 - world.rank());
  received.get();
}

void wait_for_a_slow_rank(ddp::World& world) {
  if (world.rank() == 1) std::this_thread::sleep_for(6s);
  world.barrier();
}

/// The other rank has finished while this one still seems to be stalled.
template <int SlowRank>
void end_right_after_a_long_wait(ddp::World& world) {
  if (world.rank() == SlowRank) std::this_thread::sleep_for(6s);
  world.barrier();
  if (world.rank() != SlowRank) std::this_thread::sleep_for(600ms);
}

void send_from_a_slow_helper_thread(ddp::World& world) {
  ddp::Host communicator{world};
  std::vector<float> data(1);
  const auto exchange = [&] {
    for (const auto pause : {0s, 6s}) {
      if (world.rank() == 0) std::this_thread::sleep_for(pause);
      world.rank() == 0 ? communicator.send(data, 1) : communicator.receive(data, 0);
    }
  };
  auto helper = std::async(std::launch::async, exchange);
  if (world.rank() == 1) helper.wait();
  world.barrier();
}

TEST_CASE("a cycle of waits is an error that says where each rank is, and a long wait is none") {
  auto sends = start_job(3, both_send_first);
  auto groups = start_job(2, call_groups_in_opposite_orders);
  auto closure = start_job(2, sum_while_a_peer_waits_in_ready);
  auto helper = start_job(2, receive_on_a_helper_thread);
  auto slow = start_job(3, wait_for_a_slow_rank);
  auto slow_hub = start_job(2, end_right_after_a_long_wait<0>);
  auto slow_peer = start_job(2, end_right_after_a_long_wait<1>);
  auto slow_helper = start_job(2, send_from_a_slow_helper_thread);
  check_mentions(sends.get(), {"deadlock", "rank 0 was in send(40000000 x int8) to rank 1",
                               "rank 1 was in send"});
  check_mentions(groups.get(), {"deadlock", "barrier of a group"});
  check_mentions(closure.get(), {"deadlock", "rank 0 was in sum"});
  for (auto* job : {&helper, &slow, &slow_hub, &slow_peer, &slow_helper})
    CHECK(job->get() == "no error");
}

TEST_CASE("two threads in one communicator are refused") {
  const std::string error = start_job(2, [](ddp::World& world) {
                              ddp::Host communicator{world};
                              const auto sum = [&] {
                                std::vector<float> data(10);
                                communicator.all_reduce(data);
                              };
                              for (; world.rank() == 1; std::this_thread::sleep_for(1ms))
                                world.throw_if_failed();
                              auto other = std::async(std::launch::async, sum);
                              sum();
                              other.get();
                            }).get();
  check_mentions(error, {"while another thread was using that communicator"});
}

TEST_CASE("a closure that uses its trainer's communicator behind a bucket is refused") {
  const std::string error =
      start_job(2, [](ddp::World& world) {
        test::Tensors model{{16}};
        ddp::Trainer<test::Tensors<>, ddp::Sgd, ddp::Zero2> trainer{model, world};
        trainer.step([&](ddp::Backward& pass) {
          for (; world.rank() == 1; std::this_thread::sleep_for(1ms)) world.throw_if_failed();
          std::vector<float> own(32);
          pass.ready(model);
          trainer.communicator().all_reduce(own);
          return ddp::Loss{.count = 1};
        });
      }).get();
  check_mentions(error, {"while another thread was using that communicator"});
}

}  // namespace
