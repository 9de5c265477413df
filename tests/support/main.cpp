// The `main` of every test program. It adds two rules to doctest's: a case that gives a message
// which starts with "skipped" has not passed, and a filter that matches no case is a failure.
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <string_view>

#include <doctest/doctest.h>

namespace {

struct Counts {
  int passed = 0;
  int failed = 0;
  int skipped = 0;
};

Counts& counts() {
  static Counts all;
  return all;
}

class Counter final : public doctest::IReporter {
 public:
  explicit Counter(const doctest::ContextOptions& /*options*/) {}

  void test_case_start(const doctest::TestCaseData& /*test*/) override { is_skipped_ = false; }

  void log_message(const doctest::MessageData& message) override {
    if (std::string_view{message.m_string.c_str()}.starts_with("skipped")) is_skipped_ = true;
  }

  void test_case_end(const doctest::CurrentTestCaseStats& result) override {
    if (result.failure_flags != 0) {
      ++counts().failed;
    } else {
      ++(is_skipped_ ? counts().skipped : counts().passed);
    }
  }

  void report_query(const doctest::QueryData& /*query*/) override {}
  void test_run_start() override {}
  void test_run_end(const doctest::TestRunStats& /*result*/) override {}
  void test_case_reenter(const doctest::TestCaseData& /*test*/) override {}
  void test_case_exception(const doctest::TestCaseException& /*exception*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*subcase*/) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData& /*assertion*/) override {}
  void test_case_skipped(const doctest::TestCaseData& /*filtered_out*/) override {}

 private:
  std::atomic<bool> is_skipped_ = false;
};

}  // namespace

int main(int argc, char** argv) {
  doctest::registerReporter<Counter>("counter", 1, /*isReporter=*/false);
  doctest::Context context{argc, argv};
  const int status = context.run();
  if (context.shouldExit()) return status;

  auto& [passed, failed, skipped] = counts();
  if (passed + failed + skipped == 0) {
    std::cout << "no test case matches the filters\n";
    ++failed;
  }
  std::cout << passed << " passed, " << failed << " failed, " << skipped << " skipped\n";
  return failed > 0 ? EXIT_FAILURE : status;
}
