load("//tests:defs.bzl", "ddp_test")

ddp_test(name = "bucket_test")

ddp_test(name = "communicator_test")

ddp_test(name = "schedule_test")
