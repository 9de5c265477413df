load("@ddp_launchers//:config.bzl", "LAUNCHERS")
load("@rules_cc//cc:defs.bzl", "cc_binary")

# tools/cluster_check and tools/slurm_check start it too.
cc_binary(
    name = "job",
    testonly = True,
    srcs = ["job.cpp"],
    copts = ["-Og"],
    deps = ["//:compiled"],
)

[
    sh_test(
        name = name + "_test",
        size = "medium",
        srcs = ["launcher_test.sh"],
        args = [
            "$(rootpath :job)",
            name,
            launcher,
        ],
        data = [":job"],
        tags = [
            "block-network",
            "unsanitized",
        ],
        target_compatible_with = [] if launcher else ["@platforms//:incompatible"],
    )
    for name, launcher in LAUNCHERS.items() + [("variables", "env")]
]
