// Joining a job that a launcher has started. Threads on loopback stand for its processes and
// machines.
#include "tests/support/cluster.hpp"

#include <signal.h>  // NOLINT(modernize-deprecated-headers): <csignal> need not declare POSIX.
#include <unistd.h>

#include <array>
#include <chrono>
#include <filesystem>
#include <future>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/detail/posix/child_process.hpp"
#include "ddp/detail/posix/tcp.hpp"
#include "ddp/world/cluster/environment.hpp"
#include "ddp/world/cluster/rendezvous.hpp"
#include "ddp/world/connection_pool.hpp"
#include "ddp/world/world.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"

namespace {

namespace detail = ddp::detail;
using namespace std::chrono_literals;
using detail::JobEnvironment;
using test::check_mentions;
using Variables = std::map<std::string, std::string>;
using Job = std::vector<JobEnvironment>;

std::optional<JobEnvironment> job_in(Variables variables, const Variables& outer = {},
                                     int ranks = 1) {
  variables.insert(outer.begin(), outer.end());
  return detail::EnvironmentReader{[&](const char* name) {
           return variables.contains(name) ? variables[name].c_str() : nullptr;
         }}
      .read(ranks);
}

/// "rank/size at address", or "none".
std::string place_in(const Variables& variables, const Variables& outer = {}) {
  const std::optional<JobEnvironment> job = job_in(variables, outer);
  return job ? detail::concat(job->rank, "/", job->size, " at ", job->address) : "none";
}

TEST_CASE("the innermost launcher counts, and a batch script or a shell is none") {
  const Variables batch{{"SLURM_JOB_ID", "7"},
                        {"SLURM_PROCID", "0"},
                        {"SLURM_NTASKS", "8"},
                        {"SLURM_JOB_NODELIST", "gpu[06-09]"}};
  Variables step{{"SLURM_PROCID", "3"},
                 {"SLURM_STEP_NUM_TASKS", "4"},
                 {"SLURM_STEP_NUM_NODES", "2"},
                 {"SLURM_STEP_NODELIST", "gpu[08-09]"}};
  step.insert(batch.begin(), batch.end());
  CHECK(place_in({}) == "none");
  CHECK(place_in({{"WORLD_SIZE", "8"}}, batch) == "none");
  CHECK(place_in({{"SLURM_STEP_NUM_TASKS", "1"}, {"SLURM_PTY_PORT", "1"}}, batch) == "none");
  CHECK(place_in(step) == "3/4 at gpu08");
  CHECK(place_in({{"MASTER_ADDR", "head"}}, step) == "3/4 at head");
  CHECK(place_in({{"SLURM_STEP_NUM_NODES", "1"}}, step) == "3/4 at ");
  CHECK(place_in({{"PMI_RANK", "3"}, {"PMI_SIZE", "4"}}, step) == "3/4 at gpu08");
  CHECK(place_in({{"PMI_RANK", "5"}, {"PMI_SIZE", "6"}, {"MPI_LOCALNRANKS", "2"}}, step) ==
        "5/6 at gpu06");
  CHECK(place_in(
            {{"OMPI_COMM_WORLD_RANK", "5"}, {"OMPI_COMM_WORLD_SIZE", "6"}, {"PMIX_NAMESPACE", "n"}},
            step) == "5/6 at gpu06");
  CHECK(
      place_in({{"RANK", "9"}, {"WORLD_SIZE", "16"}, {"MASTER_ADDR", "::1"}, {"MASTER_PORT", "9"}},
               step) == "9/16 at ::1");
  CHECK(detail::first_host_of("rack-a[07,12-14]n[1-2]-ib,b3") == "rack-a07n1-ib");
  CHECK(detail::first_host_of("a-1,b[2-3]") == "a-1");
}

TEST_CASE("a wrong or missing variable is named") {
  const Variables sound{
      {"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "a"}, {"MASTER_PORT", "9"}};
  const auto error_with = [&](const char* name, const char* value) {
    return test::error_of([&] { job_in({{name, value}}, sound); });
  };
  check_mentions(error_with("RANK", "2"), {"RANK must be a number from 0 to 1, not '2'"});
  check_mentions(error_with("WORLD_SIZE", "2 2"), {"WORLD_SIZE must be"});
  check_mentions(error_with("RANK", ""), {"WORLD_SIZE is '2', but RANK is not set"});
  check_mentions(error_with("WORLD_SIZE", " "), {"RANK is '1', but WORLD_SIZE is not set"});
  CHECK(place_in({{"RANK", " 1\r"}, {"MASTER_ADDR", "\ta\r\n"}}, sound) == "1/2 at a");
  check_mentions(error_with("MASTER_PORT", "70000"), {"MASTER_PORT must be"});
  check_mentions(error_with("MASTER_PORT", ""), {"set MASTER_PORT"});
  check_mentions(error_with("MASTER_ADDR", ""), {"set MASTER_ADDR"});
}

void add_ranks(ddp::World& world) {
  const int sum = world.sum(world.rank());
  CHECK(sum == world.size() * (world.size() - 1) / 2);
}

void check_all_mention(const std::vector<std::string>& errors,
                       std::initializer_list<std::string_view> parts) {
  for (const std::string& error : errors) check_mentions(error, parts);
}

TEST_CASE(
    "the ranks meet though something else listens on MASTER_PORT, unless the job has no name") {
  const detail::FileDescriptor agent = detail::try_to_listen({});
  Job job;
  for (const char* rank : {"0", "1", "2"}) {
    job.push_back(job_in({{"RANK", rank},
                          {"WORLD_SIZE", "3"},
                          {"MASTER_ADDR", "localhost"},
                          {"MASTER_PORT", std::to_string(test::port_of(agent))},
                          {"TORCHELASTIC_USE_AGENT_STORE", "True"}})
                      .value_or(JobEnvironment{}));
  }
  const test::CapturedErrors warnings;
  check_all_mention(test::errors_of(job, add_ranks), {"no error"});
  CHECK(!detail::accept_next(agent).is_open());
  check_mentions(warnings.text(), {"DDP_SECRET is not set"});

  for (JobEnvironment& rank : job) rank.is_port_held = false;
  check_all_mention(test::errors_of(job, add_ranks), {"no error"});
  job.front().id.clear();
  check_all_mention(test::errors_of({job.front()}, add_ranks), {"choose another MASTER_PORT"});
}

TEST_CASE("two jobs, and two attempts at one, do not mix on the same port") {
  const detail::FileDescriptor agent = detail::try_to_listen({});
  Job all;
  for (const auto& [run, restarts] : {std::pair{"none", "0"}, {"none", "1"}, {"other", "2"}}) {
    for (const char* rank : {"2", "1", "0"}) {
      all.push_back(job_in({{"RANK", rank},
                            {"WORLD_SIZE", "3"},
                            {"LOCAL_WORLD_SIZE", "3"},
                            {"MASTER_PORT", std::to_string(test::port_of(agent))},
                            {"DDP_SECRET", "s"},
                            {"TORCHELASTIC_RUN_ID", run},
                            {"TORCHELASTIC_RESTART_COUNT", restarts}})
                        .value_or(JobEnvironment{}));
    }
  }
  check_all_mention(test::errors_of(all,
                                    [](ddp::World& world) {
                                      CHECK(world.all_gather(world.restarts()) ==
                                            std::vector<int>(3, world.restarts()));
                                    }),
                    {"no error"});
}

TEST_CASE("machines that have counted different restarts meet, and take the highest count") {
  const std::string run = test::job_on("a").front().id;
  Job job;
  for (const char* number : {"0", "1", "2"}) {
    job.push_back(job_in({{"RANK", number},
                          {"WORLD_SIZE", "3"},
                          {"LOCAL_WORLD_SIZE", "1"},
                          {"MASTER_ADDR", "localhost"},
                          {"DDP_SECRET", "s"},
                          {"TORCHELASTIC_RUN_ID", run},
                          {"TORCHELASTIC_RESTART_COUNT", number}})
                      .value_or(JobEnvironment{}));
  }
  check_all_mention(test::errors_of(job, [](ddp::World& world) { CHECK(world.restarts() == 2); }),
                    {"no error"});
}

TEST_CASE("an absent rank is named on every rank") {
  Job job = test::job_on("abc");
  job.pop_back();
  check_all_mention(test::errors_of(job, add_ranks, {.timeout = 1500ms}),
                    {"rank 2 has not come", "1.5 s"});
  check_all_mention(test::errors_of({job.back()}, add_ranks, {.timeout = 50ms}),
                    {"rank 0 has not answered at 'localhost', ports"});
}

TEST_CASE("ranks that disagree about the job are told so") {
  Job job = test::job_on("ab");
  job[1].size = 3;
  check_all_mention(test::errors_of(job, add_ranks), {"world size of 2", "rank 1 on host b has 3"});
  job = test::job_on("abc");
  job[2].rank = 1;
  check_all_mention(test::errors_of(job, add_ranks), {"has the rank of a process on host"});
  job = test::job_on("ab");
  job[1].secret = "open barley";
  const test::CapturedErrors warnings;
  const std::vector<std::string> errors = test::errors_of(job, add_ranks, {.timeout = 1s});
  check_mentions(warnings.text(), {"warning: rank 0 at", "has refused rank 1"});
  check_mentions(errors[0], {"rank 1 has not come"});
  check_mentions(errors[1], {"DDP_SECRET must be the same"});
  job[0].interface = "absent0";
  check_all_mention(test::errors_of({job[0]}, add_ranks),
                    {"no network interface 'absent0'", "'lo'"});
}

TEST_CASE("a job runs over IPv6") {
  const std::vector<detail::SocketAddress> loopback = detail::resolve("::1");
  if (loopback.empty() || !detail::try_to_listen(loopback.front()).is_open()) {
    MESSAGE("skipped: this machine has no IPv6");
    return;
  }
  Job job = test::job_on("ab");
  for (JobEnvironment& rank : job) rank.address = "[::1]";
  check_all_mention(
      test::errors_of(job,
                      [](ddp::World& world) {
                        CHECK(detail::connection_pool_of(world).address_of(world.rank()).at(0) ==
                              detail::resolve("::1").front());
                      }),
      {"no error"});
}

TEST_CASE("a dead or a frozen rank is named with its host, and with every rank's last call") {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    Job job = test::job_on("aabc");
    const ddp::LaunchOptions options{.timeout = signal == SIGKILL ? 1h : 2s};
    const auto body = [&](ddp::World& world) {
      world.barrier();
      if (world.rank() == 2) static_cast<void>(::raise(signal));
      add_ranks(world);
    };
    const detail::ChildProcess victim{
        [&] { return static_cast<int>(test::errors_of({job[2]}, body, options).size()); }};
    job.erase(job.begin() + 2);
    const std::vector<std::string> errors = test::errors_of(job, body, options);
    check_all_mention(errors, {signal == SIGKILL ? "rank 2 on host b died"
                                                 : "rank 2 on host b has been silent for 2 s",
                               "its last call was"});
    if (signal == SIGSTOP)
      check_all_mention(errors, {"ranks 0-1, 3 were in sum(1 x int32) (call 2)"});
  }
}

TEST_CASE("a group finds its own dead or frozen rank once rank 0 has left") {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    Job job = test::job_on("abb");
    const ddp::LaunchOptions options{.timeout = 2s};
    const auto body = [&](ddp::World& world) {
      ddp::World group = world.split(world.rank() > 0);
      if (world.rank() == 0) return;
      std::this_thread::sleep_for(200ms);
      if (world.rank() == 2) static_cast<void>(::raise(signal));
      group.barrier();
    };
    const detail::ChildProcess victim{
        [&] { return static_cast<int>(test::errors_of({job[2]}, body, options).size()); }};
    job.pop_back();
    check_mentions(test::errors_of(job, body, options).back(),
                   {"rank 2 on host b", signal == SIGKILL ? " died" : " has been silent"});
  }
}

TEST_CASE("a launcher's only process forks the ranks that were asked for") {
  const Variables one_task{
      {"SLURM_JOB_ID", "7"}, {"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}};
  const Variables one_pod{
      {"RANK", "0"}, {"WORLD_SIZE", "1"}, {"MASTER_ADDR", "pod"}, {"MASTER_PORT", "9"}};
  CHECK(job_in(one_task));
  CHECK(!job_in(one_task, {}, 4));
  CHECK(!job_in(one_pod, {}, 8));
  const test::CapturedErrors lines;
  CHECK(job_in({{"WORLD_SIZE", "2"}}, one_pod, 8));
  check_mentions(lines.text(), {"the job has 2 ranks and not 8"});
}

/// The two ranks of a job with plain variables. Each has these and its own further ones.
Job pair_with(const Variables& first, const Variables& second) {
  const Variables both{{"WORLD_SIZE", "2"},
                       {"MASTER_ADDR", "localhost"},
                       {"DDP_JOB_ID", test::job_on("a").front().id}};
  Job job;
  for (Variables own : {first, second}) {
    own["RANK"] = std::to_string(job.size());
    job.push_back(job_in(own, both).value_or(JobEnvironment{}));
  }
  return job;
}

TEST_CASE("without DDP_SECRET a job uses a key file, and without that it stays on loopback") {
  namespace fs = std::filesystem;
  const test::Scratch scratch;
  const Variables at_home{{"HOME", scratch / "home"}};
  const test::CapturedErrors warnings;
  check_all_mention(test::errors_of(pair_with(at_home, at_home), add_ranks), {"no error"});
  CHECK(warnings.text().empty());
  const std::string file = scratch / "home/.ddp/secret";
  CHECK(fs::status(file).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  CHECK(test::names_in(scratch / "home/.ddp") == "secret");

  // The file ends with a newline, which is no part of the secret.
  check_all_mention(
      test::errors_of(pair_with(at_home, {{"DDP_SECRET", test::read_file(file)}}), add_ranks),
      {"no error"});
  check_mentions(
      test::errors_of(pair_with(at_home, {{"HOME", scratch / "other"}}), add_ranks, {.timeout = 1s})
          .back(),
      {"has refused rank 1", "~/.ddp/secret"});

  fs::permissions(file, fs::perms::others_read, fs::perm_options::add);
  Job job = pair_with(at_home, {});
  for (JobEnvironment& rank : job) rank.address = "node01.invalid";
  const std::vector<std::string> errors = test::errors_of(job, add_ranks);
  check_mentions(errors[0], {"chmod 600", "can be reached over a network"});
  check_mentions(errors[1], {"HOME is not set", "can be reached over a network"});
}

TEST_CASE("two jobs that nothing tells apart are both refused") {
  Job job = test::job_on("ab");
  const detail::Port port = test::port_of(detail::try_to_listen({}));
  for (JobEnvironment& rank : job)
    rank = {.rank = rank.rank, .size = 2, .port = port, .secret = "s"};
  const auto start = [&](int rank) {
    return test::errors_of({job[static_cast<std::size_t>(rank)]}, add_ranks).front();
  };
  std::array rank_0s{std::async(std::launch::async, start, 0),
                     std::async(std::launch::async, start, 0)};
  // The one that has found the port taken ends first.
  std::size_t loser = 0;
  while (rank_0s.at(loser).wait_for(1ms) != std::future_status::ready) loser = 1 - loser;
  check_mentions(rank_0s.at(loser).get(), {"cannot listen"});
  check_all_mention({start(1), start(1), rank_0s.at(1 - loser).get()},
                    {"two jobs cannot be told apart"});
}

TEST_CASE("the rendezvous has a longer limit than a silent rank") {
  CHECK(detail::start_timeout_of({}) == 10min);
  CHECK(detail::start_timeout_of({.timeout = 1s}) == 10s);
  CHECK(detail::start_timeout_of({.start_timeout = 3s}) == 3s);
}

}  // namespace
