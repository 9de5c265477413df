# These take about 100 seconds each, so CI runs them and `//...` does not.
test_suite(
    name = "exhaustive",
    tags = ["manual"],
    tests = [
        "//tests/compile:headers_alone_test",
        "//tests/cuda:schedules_test",
    ],
)
