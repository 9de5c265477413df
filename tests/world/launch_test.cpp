#include <signal.h>  // NOLINT(modernize-deprecated-headers)
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/detail/posix/mapping.hpp"
#include "ddp/policy/communicator/host.hpp"
#include "ddp/trainer.hpp"
#include "ddp/world/launch_threads.hpp"

#include "tests/support/checks.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/tensors.hpp"

namespace {

using namespace std::chrono_literals;
using test::check_mentions;
using test::error_of;
using test::on_processes;

/// Deadlines that no test lives to see. A failure that is reported under them was not waited for.
constexpr ddp::LaunchOptions patient{.ranks = 3, .timeout = 1h, .busy_timeout = 1h, .grace = 1h};

void say(const std::string& line) { std::cerr << line + "\n"; }

TEST_CASE("each rank is a process of its own, and success is silent") {
  const pid_t parent = ::getpid();
  const auto [status, errors] = on_processes({.ranks = 8}, [&](ddp::World& world) {
    const std::vector<pid_t> ids = world.all_gather(::getpid());
    return ids.front() != ids.back() && ::getpid() != parent ? 0 : 1;
  });
  CHECK(status == 0);
  CHECK(errors.empty());
}

TEST_CASE("a job that fails is started anew, but only so often") {
  const auto fails_twice = [](ddp::World& world) {
    if (world.restarts() == 0 && world.rank() == 1) ::kill(::getpid(), SIGKILL);
    if (world.restarts() == 1 && world.rank() == 0) throw std::runtime_error{"again"};
    world.barrier();
    return 0;
  };
  const auto [status, errors] = on_processes({.ranks = 2, .max_restarts = 2}, fails_twice);
  CHECK(status == 0);
  check_mentions(errors, {"rank 1 was killed", "restarting the job (1 of 2)", "again", "(2 of 2)"});
  CHECK(on_processes({.ranks = 2, .max_restarts = 1}, fails_twice).status == 1);

  const auto on_threads = [](int max_restarts) {
    return error_of([&] {
      ddp::launch_threads({.ranks = 2, .max_restarts = max_restarts},
                          [](ddp::World& world) { return world.restarts() < 2 ? 1 : 0; });
    });
  };
  CHECK(on_threads(2) == "no error");
  check_mentions(on_threads(1), {"ended with status 1"});
  check_mentions(on_threads(-1), {"'max_restarts'"});
}

TEST_CASE("an exception is printed once, with its rank") {
  const auto [status, errors] = on_processes(patient, [](ddp::World& world) {
    if (world.rank() == 1) throw std::runtime_error{"no such file"};
    world.barrier();
    return 0;
  });
  CHECK(status == 1);
  CHECK(errors == "ddp: rank 1 failed: no such file\n");
}

TEST_CASE("a rank's own status becomes the job's") {
  const auto [status, errors] = on_processes(patient, [](ddp::World& world) {
    if (world.rank() == 2) return 7;
    world.barrier();
    return 0;
  });
  CHECK(status == 7);
  CHECK(errors == "ddp: rank 2 ended with status 7\n");
}

TEST_CASE("a rank that exits by itself fails the job") {
  const auto [status, errors] = on_processes(patient, [](ddp::World& world) {
    if (world.rank() == 1) std::_Exit(0);
    world.barrier();
    return 0;
  });
  CHECK(status == 1);
  check_mentions(errors, {"rank 1 exited with status 0 before its function returned"});
}

TEST_CASE_TEMPLATE("a rank that is killed in a step is named by the others at once", Communicator,
                   ddp::SharedMemory, ddp::TcpRing) {
  for (const int victim : {2, 0}) {
    const auto [status, errors] = on_processes(patient, [&](ddp::World& world) {
      test::Tensors model{{100'000, 100'000}};
      ddp::Trainer<decltype(model), Communicator> trainer{model, world};
      trainer.step(model.adding(model.values()));
      world.barrier();
      say("survivor: " + error_of([&] {
            trainer.step([&](ddp::Backward& pass) {
              if (world.rank() == victim) ::kill(::getpid(), SIGKILL);
              return model.adding(model.values())(pass);
            });
          }));
      return 0;
    });
    const std::string rank = "rank " + std::to_string(victim);
    CHECK(status == 128 + SIGKILL);
    const std::string survivor = errors.substr(0, errors.find('\n') + 1);
    const std::string opening = "survivor: " + rank + " died; its last call was ";
    CHECK(survivor.starts_with(opening));
    CHECK(errors.substr(survivor.size()).starts_with(opening));
    CHECK(errors.ends_with("\nddp: " + rank + " was killed by signal 9 (Killed)\n"));
  }
}

TEST_CASE("a rank that stops after its last call is not waited for either") {
  const auto [status, errors] =
      on_processes({.ranks = 2, .timeout = 1s, .grace = 100ms}, [&](ddp::World& world) {
        world.barrier();
        if (world.rank() == 1) ::kill(::getpid(), SIGSTOP);
        return 0;
      });
  CHECK(status == 1);
  check_mentions(errors, {"rank 1 has been stopped for 1 s"});
}

TEST_CASE("ranks that cannot wind up after a failure are killed, and the failure is told") {
  const auto [status, errors] =
      on_processes({.ranks = 2, .timeout = 1s, .grace = 100ms}, [](ddp::World& world) {
        static_cast<void>(error_of([&] { static_cast<void>(world.broadcast(0, world.rank())); }));
        return ::pause();
      });
  CHECK(status == 1);
  check_mentions(errors, {"the ranks made different calls"});
}

TEST_CASE("a launched job keeps NCCL on the loopback interface, unless told otherwise") {
  const auto chosen = [] { return std::getenv("NCCL_SOCKET_IFNAME"); };  // NOLINT(*-mt-unsafe)
  const std::string expected = chosen() != nullptr ? chosen() : "lo";
  CHECK(on_processes({}, [&](ddp::World&) { return chosen() == expected ? 0 : 1; }).status == 0);
}

TEST_CASE("a status that the system would cut to 0 still fails the job") {
  CHECK(on_processes({}, [](ddp::World&) { return 256; }).status == 1);
}

TEST_CASE("a frozen rank is named after the timeout, and killed") {
  for (const int victim : {1, 0}) {
    const auto [status, errors] =
        on_processes({.ranks = 3, .timeout = 1s, .grace = 100ms}, [&](ddp::World& world) {
          world.barrier();
          if (world.rank() == victim) ::kill(::getpid(), SIGSTOP);
          static_cast<void>(error_of([&] { world.barrier(); }));  // Even if the others cope.
          return 0;
        });
    CHECK(status == 1);
    check_mentions(errors, {"rank " + std::to_string(victim) + " has been silent for 1 s"});
  }
}

TEST_CASE("a rank that never hears of a failure is killed after the grace") {
  const auto [status, errors] = on_processes({.ranks = 2, .grace = 100ms}, [](ddp::World& world) {
    if (world.rank() == 1) throw std::runtime_error{"gone"};
    std::this_thread::sleep_for(1h);
    return 0;
  });
  CHECK(status == 1);
  CHECK(errors == "ddp: rank 1 failed: gone\n");
}

/// A launcher in a process group of its own, whose ranks reduce until they are told to stop.
class BackgroundJob {
 public:
  static constexpr int ranks = 3;

  explicit BackgroundJob(std::chrono::duration<double> timeout) {
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);  // Orphans become this process's children.
    launcher_ = ::fork();                // NOLINT(cppcoreguidelines-prefer-member-initializer)
    if (launcher_ == 0) {
      ::setpgid(0, 0);
      static_cast<void>(::signal(SIGINT, SIG_DFL));
      ::_exit(on_processes({.ranks = ranks, .timeout = timeout, .busy_timeout = timeout},
                           [&](ddp::World& world) {
                             ddp::SharedMemory shared{world};
                             const ddp::Memory memory = shared.allocate(1 << 20);
                             board_->ids.at(static_cast<std::size_t>(world.rank())) = ::getpid();
                             while (!world.max(board_->stop.load()))
                               shared.all_reduce(memory.as<float>());
                             return 0;
                           })
                  .status);
    }
    for (const auto& id : board_->ids) {
      while (id == 0) std::this_thread::sleep_for(1ms);
    }
  }

  [[nodiscard]] pid_t launcher() const { return launcher_; }
  [[nodiscard]] pid_t first_rank() const { return board_->ids.front(); }
  void stop() { board_->stop = true; }

  /// Returns the launcher's wait status once no process of the job is left.
  [[nodiscard]] int join() const {
    int status = 0;
    ::waitpid(launcher_, &status, 0);
    while (::waitpid(-launcher_, nullptr, 0) > 0) {
    }
    for (const auto& id : board_->ids) CHECK(::kill(id, 0) == -1);
    return status;
  }

 private:
  struct Board {
    std::array<std::atomic<pid_t>, ranks> ids;
    std::atomic<bool> stop;
  };

  std::shared_ptr<std::byte> memory_ =
      ddp::detail::map_memory(sizeof(Board), MAP_SHARED | MAP_ANONYMOUS);
  Board* board_ = new (memory_.get()) Board{};
  pid_t launcher_ = 0;
};

TEST_CASE("Ctrl-C leaves no process") {
  const BackgroundJob job{60s};
  ::kill(-job.launcher(), SIGINT);
  CHECK(WTERMSIG(job.join()) == SIGINT);
}

TEST_CASE("kill -9 of the launcher leaves no process, and no shared memory has a name") {
  const BackgroundJob job{60s};
  std::ifstream maps{"/proc/" + std::to_string(job.first_rank()) + "/maps"};
  int blocks = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find(" rw-s ") == std::string::npos) continue;
    CHECK_MESSAGE(line.ends_with("(deleted)"), line);
    blocks += line.find("memfd:ddp") != std::string::npos ? 1 : 0;
  }
  CHECK(blocks == 2);
  ::kill(job.launcher(), SIGKILL);
  CHECK(WTERMSIG(job.join()) == SIGKILL);
}

TEST_CASE("a job that is suspended as a whole for longer than the timeout goes on") {
  BackgroundJob job{1s};
  ::kill(-job.launcher(), SIGSTOP);
  std::this_thread::sleep_for(1500ms);
  ::kill(-job.launcher(), SIGCONT);
  std::this_thread::sleep_for(200ms);
  job.stop();
  CHECK(job.join() == 0);
}

}  // namespace
