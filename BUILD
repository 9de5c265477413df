load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

CUDA_HEADERS = [
    "include/ddp/device/cuda/**",
    "include/ddp/nccl.hpp",
    "include/ddp/policy/communicator/nccl/**",
]

MPI_HEADERS = [
    "include/ddp/mpi.hpp",
    "include/ddp/policy/communicator/mpi/**",
]

TORCH_HEADERS = [
    "include/ddp/torch.hpp",
    "include/ddp/torch/**",
]

# The core and every host policy. It needs only the standard library and Linux.
cc_library(
    name = "ddp",
    hdrs = glob(
        ["include/ddp/**/*.hpp"],
        exclude = ["include/ddp/eigen.hpp"] + CUDA_HEADERS + MPI_HEADERS + TORCH_HEADERS,
    ),
    linkopts = ["-pthread"],
    # Not `includes`, which would make these system headers and hide their warnings.
    strip_include_prefix = "include",
)

cc_library(
    name = "eigen",
    hdrs = ["include/ddp/eigen.hpp"],
    strip_include_prefix = "include",
    deps = [
        ":ddp",
        ":eigen_library",
    ],
)

# A project with an Eigen of its own sets this to it.
label_flag(
    name = "eigen_library",
    build_setting_default = "@ddp_eigen//:eigen",
)

cc_library(
    name = "mpi",
    hdrs = glob(MPI_HEADERS),
    strip_include_prefix = "include",
    deps = [
        ":ddp",
        "@ddp_mpi//:mpi",
    ],
)

cc_library(
    name = "torch",
    hdrs = glob(TORCH_HEADERS),
    strip_include_prefix = "include",
    deps = [
        ":ddp",
        "@ddp_torch//:torch",
    ],
)

# For a `cuda_library` of //bazel:cuda.bzl.
cc_library(
    name = "nccl",
    deps = [
        ":nccl_headers",
        "@ddp_cuda//:libraries",
    ],
)

# Without the libraries, for which the tests have a stand-in.
cc_library(
    name = "nccl_headers",
    hdrs = glob(CUDA_HEADERS),
    strip_include_prefix = "include",
    visibility = ["//:__subpackages__"],
    deps = [
        ":ddp",
        "@ddp_cuda//:headers",
    ],
)

filegroup(
    name = "headers",
    srcs = glob(["include/ddp/**"]),
    visibility = ["//:__subpackages__"],
)

filegroup(
    name = "manual",
    srcs = [
        "CHANGELOG.md",
        "README.md",
    ] + glob(["docs/**/*.md"]),
    visibility = ["//:__subpackages__"],
)
