load("//tests:defs.bzl", "ddp_test")

ddp_test(name = "sampler_test")
