// The observers that write. tests/outputs has other programs read their files.
#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <limits>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include <doctest/doctest.h>

#include "ddp/ddp.hpp"
#include "ddp/detail/json.hpp"

#include "tests/checkpoint/disk.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/files.hpp"
#include "tests/support/finished_step.hpp"
#include "tests/support/ranks.hpp"

namespace {

using namespace std::chrono_literals;
using test::check_mentions;
using test::error_of;

/// A step of 2 s, of which 0.5 s are outside the trainer.
ddp::FinishedStep finished(ddp::World& world, std::int64_t steps, double loss,
                           bool updated = true) {
  const ddp::StepReport report{.loss = loss,
                               .count = 300,
                               .grad_norm = 0.25,
                               .lr = 0.125,
                               .loss_scale = 1,
                               .updated = updated};
  return test::finished_step(world, steps, report,
                             {.outside = 0.5s, .compute = 1s, .waiting = 0.25s, .update = 0.25s});
}

void require_json(std::string_view text) {
  ddp::detail::JsonReader reader{text};
  reader.skip();
  reader.expect_end();
}

TEST_CASE("progress shows the recent loss, the speed and the time left, from where a run resumed") {
  test::on_threads(2, [](ddp::World& world) {
    std::ostringstream out;
    ddp::Progress progress{{.total_steps = 100, .unit = "tokens", .log = &out}};
    progress.after_step(finished(world, 58, 9));
    progress.after_step(finished(world, 59, 3));
    progress.after_step(finished(world, 59, std::numeric_limits<double>::quiet_NaN(), false));
    progress.after_step(finished(world, 60, 2));
    CHECK(out.str() == (world.rank() != 0 ? ""
                                          : "step 58/100  loss 9.0000  200 tokens/s  1:03 left\n"
                                            "step 60/100  loss 2.5000  120 tokens/s  1:40 left\n"));
  });
}

TEST_CASE("progress rewrites one line in place, and ends it even if the run stops early") {
  test::on_threads(1, [](ddp::World& world) {
    for (const int total : {0, 2}) {
      std::ostringstream out;
      {
        ddp::Progress progress{{.total_steps = total, .log = &out, .in_place = true}};
        for (const int step : {1, 2}) progress.after_step(finished(world, step, 1));
      }
      CHECK(std::ranges::count(out.str(), '\r') == 2);
      CHECK(out.str().find('\n') == out.str().size() - 1);
      check_mentions(out.str(),
                     {total == 0 ? "\rstep 2  loss 1.0000  171 samples/s\x1b[K" : "0:00 left"});
    }
  });
}

TEST_CASE("JSON Lines keeps what a file holds, and has no number that JSON lacks") {
  const test::Scratch scratch;
  const std::string file = scratch / "my run/ü.jsonl";
  test::write_file(file, R"({"step":1,"lo)");
  test::on_threads(2, [&](ddp::World& world) {
    ddp::JsonLines metrics{world, file, {.every_steps = 2}};
    for (const int step : {1, 2, 3}) metrics.after_step(finished(world, step, 1.5));
    metrics.log(3, "a \"b\"\n\xff", std::numeric_limits<double>::infinity());
    check_mentions(error_of([&] { metrics.log(3, "step", 1); }), {"cannot be named 'step'"});
  });
  CHECK(test::read_file(file) ==
        R"({"step":1,"lo)"
        "\n"
        R"({"step":2,"updated":true,"loss":1.5,"count":300,"grad_norm":0.25,"lr":0.125,)"
        R"("loss_scale":1,"seconds/step":2,"seconds/outside":0.5,"seconds/compute":1,)"
        R"("seconds/waiting":0.25,"seconds/update":0.25})"
        "\n"
        R"({"step":3,"a \"b\"\u000a\\xff":null})"
        "\n");
}

TEST_CASE("a file that cannot be opened is an error, and a full disk is one warning") {
  const test::Scratch scratch;
  const test::CapturedErrors errors;
  test::write_file(scratch / "file", "");
  test::on_threads(1, [&](ddp::World& world) {
    check_mentions(error_of([&] { ddp::JsonLines{world, scratch.path()}; }),
                   {scratch.path(), "Is a directory"});
    check_mentions(error_of([&] { ddp::TensorBoard{world, scratch / "file"}; }),
                   {"Not a directory"});
    check_mentions(error_of([&] { ddp::TensorBoard{world, ""}; }), {"not a path"});
    check_mentions(error_of([&] { ddp::Trace{world, scratch / "t", {.steps = 0}}; }),
                   {"'steps' must be at least 1"});

    ddp::JsonLines metrics{world, scratch / "file"};
    {
      const test::WatchedDisk full{[](std::string_view, const std::string&) { return ENOSPC; }};
      for (const int step : {1, 2}) metrics.log(step, "x", 0);
    }
    metrics.log(3, "x", 0);
  });
  CHECK(test::read_file(scratch / "file") == "{\"step\":3,\"x\":0}\n");
  check_mentions(errors.text(), {"No space left", "training goes on"});
  CHECK(std::ranges::count(errors.text(), '\n') == 1);
}

TEST_CASE("a trace has each rank's events in its window, and is whole after every step") {
  const test::Scratch scratch;
  const std::string file = scratch / "trace.json";
  test::write_file(file, std::string(100'000, ' '));
  test::on_threads(2, [&](ddp::World& world) {
    ddp::Trace trace{world, file, {.skip = 1, .steps = 2}};
    const std::chrono::steady_clock::time_point start{1s + world.rank() * 7us};
    const std::array<std::string_view, 2> names{"a\"", "\xfe"};
    for (std::int64_t steps = 1; steps <= 4; ++steps) {
      CHECK(trace.needs(steps - 1).events == (steps == 2 || steps == 3));
      const std::array events{ddp::StepEvent{ddp::StepEvent::Kind::reduce, start + steps * 1ms,
                                             start + steps * 1ms + 1500ns, 3, 64, names}};
      ddp::FinishedStep step = finished(world, steps, 1);
      step.events = events;
      trace.after_step(step);
      if (world.rank() == 0) require_json(test::read_file(file));
    }
  });
  const std::string text = test::read_file(file);
  check_mentions(text, {R"("name":"rank 1")",
                        R"("name":"reduce bucket 3","pid":1,"tid":100003,"ts":0.000,"dur":1.500,)",
                        R"("pid":2,"tid":100005,"ts":1007.000,"dur":1.500,"args":{"step":3,)",
                        R"("bytes":64,"tensors":2,"first":"a\"","last":"\\xfe"})"});
  CHECK(text.find(R"("step":1)") == std::string::npos);
  CHECK(text.find(R"("step":4)") == std::string::npos);
}

}  // namespace
