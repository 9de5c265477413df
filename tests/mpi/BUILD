load("@ddp_mpi//:config.bzl", "MPIRUN")
load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "cases",
    testonly = True,
    srcs = [
        "mpi_test.cpp",
        "surface_test.cpp",
    ],
    copts = ["-Og"],
    deps = [
        "//:mpi",
        "//tests/support",
    ],
)

[
    sh_test(
        name = name + "_test",
        size = "medium",
        srcs = ["run.sh"],
        args = [
            MPIRUN,
            name,
            "$(rootpath :cases)",
            "$(rootpath //examples:mpi)",
        ],
        data = [
            ":cases",
            "//examples:mpi",
        ],
        tags = [
            "block-network",
            "unsanitized",
        ] + tags,
    )
    for name, tags in {
        "huge": ["manual"],  # It needs 10 GB of memory.
        "mpi": [],
    }.items()
]
