#include "tests/support/cluster.hpp"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/detail/text.hpp"
#include "ddp/world/cluster/rendezvous.hpp"
#include "ddp/world/supervisor.hpp"
#include "ddp/world/world.hpp"

#include "tests/support/checks.hpp"

namespace test {

std::vector<ddp::detail::JobEnvironment> job_on(std::string_view hosts) {
  static std::atomic<int> jobs = 0;
  const std::string id =
      ddp::detail::concat("test ", ::getpid(), " ", ++jobs, " ",
                          std::chrono::steady_clock::now().time_since_epoch().count());
  std::vector<ddp::detail::JobEnvironment> job;
  for (const char host : hosts) {
    job.push_back({.rank = static_cast<int>(job.size()),
                   .size = static_cast<int>(hosts.size()),
                   .id = id,
                   .secret = "open sesame",
                   .host = {host}});
  }
  return job;
}

std::vector<std::string> errors_of(const std::vector<ddp::detail::JobEnvironment>& job,
                                   const Rank& body, const ddp::LaunchOptions& options) {
  std::vector<std::string> errors(job.size());
  std::vector<std::jthread> threads;
  threads.reserve(job.size());
  for (std::size_t i = 0; i < job.size(); ++i) {
    threads.emplace_back([&, i] {
      errors[i] = error_of([&] {
        ddp::World world =
            ddp::detail::make_world(ddp::detail::join_job(job[i], options.timeout), options);
        ddp::detail::supervisor_of(world).guard([&] { body(world); });
      });
    });
  }
  threads.clear();
  return errors;
}

void on_hosts(std::string_view hosts, const Rank& body) {
  for (const std::string& error : errors_of(job_on(hosts), body))
    CHECK_MESSAGE(error == "no error", error);
}

}  // namespace test
