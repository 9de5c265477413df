#include "tests/support/ranks.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <functional>
#include <initializer_list>
#include <iterator>
#include <string>
#include <string_view>

#include "ddp/detail/posix/file_descriptor.hpp"
#include "ddp/world/launch.hpp"
#include "ddp/world/launch_threads.hpp"

#include "tests/support/checks.hpp"

namespace test {

Rank& rank_set_up() {
  static Rank set_up = [](ddp::World& /*world*/) {};
  return set_up;
}

void on_threads(int ranks, const Rank& body) {
  ddp::launch_threads(ranks, [&](ddp::World& world) {
    rank_set_up()(world);
    body(world);
  });
}

void check_all_throw(int ranks, const Rank& body, std::initializer_list<std::string_view> parts) {
  on_threads(ranks,
             [&](ddp::World& world) { check_mentions(error_of([&] { body(world); }), parts); });
}

JobResult on_processes(const ddp::LaunchOptions& options,
                       const std::function<int(ddp::World&)>& body) {
  using ddp::detail::FileDescriptor;
  const FileDescriptor capture{::memfd_create("stderr", 0), "capture standard error"};
  const FileDescriptor original{::dup(STDERR_FILENO), "keep standard error"};
  ::fcntl(capture.number(), F_SETFL, O_APPEND);
  ::dup2(capture.number(), STDERR_FILENO);
  const int status = ddp::launch(options, body);
  ::dup2(original.number(), STDERR_FILENO);
  std::ifstream captured{"/proc/self/fd/" + std::to_string(capture.number())};
  return {status, {std::istreambuf_iterator<char>{captured}, {}}};
}

}  // namespace test
