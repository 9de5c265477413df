load("//tests:defs.bzl", "ddp_test")

ddp_test(name = "world_test")

ddp_test(name = "launch_test")
