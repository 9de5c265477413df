load("@ddp_cuda//:config.bzl", "NVCC")
load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load("//bazel:cuda.bzl", "cuda_library", "nvcc")
load("//tests:defs.bzl", "test_cases")

package(default_testonly = True)

KERNEL_DEPS = [
    "//:compiled",
    "//:nccl_headers",
    "//examples/policies",
    "//tests/support:rules",
]

cuda_library(
    name = "kernels",
    testonly = True,
    src = "kernels.cu",
    flags = ["-Xcompiler=-Og"],
    gencode = "arch=compute_80,code=compute_80",
    deps = KERNEL_DEPS,
    alwayslink = True,
)

cuda_library(
    name = "reckless_kernels",
    testonly = True,
    src = "kernels.cu",
    flags = [
        "--use_fast_math",
        "-Xcompiler=-Og",
    ],
    gencode = "arch=compute_100,code=compute_100",
    tags = ["manual"],
    deps = KERNEL_DEPS,
    alwayslink = True,
)

cc_library(
    name = "platform",
    srcs = ["platform.cpp"],
    hdrs = [
        "platform.hpp",
        "seeded_kernels.hpp",
    ],
    copts = ["-Og"],
    defines = ["DDP_TEST_ON_CUDA"],
    linkstatic = True,
    deps = [
        "//:nccl_headers",
        "//tests/support",
    ],
    alwayslink = True,
)

cuda_library(
    name = "seeded_kernels",
    testonly = True,
    src = "seeded_kernels.cu",
    flags = ["-Xcompiler=-Og"],
    gencode = "arch=compute_80,code=compute_80",
    deps = [":platform"],
)

# The tests that run both on the model and on GPUs. tools/gpu/CMakeLists.txt has the same.
test_cases(
    name = "portable_cases",
    srcs = [
        "kernel_test.cpp",
        "nccl_test.cpp",
        "surface_test.cpp",
        "trainer_test.cpp",
    ] + select({
        "//tests/trainer:sanitized": ["//tests/trainer:on_any_device"],
        "//conditions:default": ["process_test.cpp"],
    }),
    deps = [
        ":platform",
        "//examples/policies",
        "//tests/surface:fields",
    ],
)

# The trainer's tests of the host, built again for CUDA. That takes minutes, so `//...` leaves it out.
test_cases(
    name = "trainer_cases",
    srcs = ["//tests/trainer:on_any_device"],
    tags = ["manual"],
    deps = [
        ":platform",
        "//examples/policies",
    ],
)

test_cases(
    name = "model_cases",
    srcs = ["failure_test.cpp"] + select({
        "//tests/trainer:sanitized": [],
        "//conditions:default": ["model_test.cpp"],
    }),
    deps = [
        ":platform",
        "//tests/cuda/model",
    ] + select({
        "//tests/trainer:sanitized": [],
        "//conditions:default": [":seeded_kernels"],
    }),
)

# CUDA does not survive a fork, so the files that fork run in a process of their own.
FORKING = "*/process_test.cpp,*/model_test.cpp"

FILTERS = {
    "processes": ["--source-file=" + FORKING],
    "threads": ["--source-file-exclude=" + FORKING],
}

[
    [
        cc_test(
            name = name + "_test",
            size = "medium",
            args = args,
            data = ["//tests/reference:optimizers.txt"],
            tags = ["unsanitized"] if name == "processes" else [],
            deps = [
                ":kernels",
                ":model_cases",
                ":portable_cases",
            ],
        ),
        # Linked with the real libraries, for `bazel run` on a machine with a GPU.
        cc_binary(
            name = name + "_on_gpu",
            args = args,
            data = ["//tests/reference:optimizers.txt"],
            tags = ["manual"] if name == "threads" else [],
            deps = [
                ":kernels",
                ":portable_cases",
                "//:cublas",
                "//:nccl",
            ] + ([":trainer_cases"] if name == "threads" else []),
        ),
    ]
    for name, args in FILTERS.items()
]

# What tools/gpu_check does on a machine with one GPU.
cc_test(
    name = "one_gpu_test",
    size = "medium",
    args = ["--source-file=*/process_test.cpp"],
    env = {"CUDA_MODEL_GPUS": "1"},
    tags = ["unsanitized"],
    deps = [
        ":kernels",
        ":portable_cases",
        "//tests/cuda/model",
    ],
)

cc_binary(
    name = "on_the_model",
    data = ["//tests/reference:optimizers.txt"],
    tags = ["manual"],
    deps = [
        ":kernels",
        ":portable_cases",
        ":trainer_cases",
        "//tests/cuda/model",
    ],
)

sh_test(
    name = "schedules_test",
    size = "large",
    srcs = ["schedules_test.sh"],
    args = ["$(rootpath :on_the_model)"],
    data = [":on_the_model"],
    tags = ["manual"],
    visibility = ["//tests:__pkg__"],
)

cc_test(
    name = "fast_math_test",
    size = "small",
    args = ["--test-case=*bits*"] + FILTERS["threads"],
    tags = ["manual"],
    visibility = ["//tests:__pkg__"],
    deps = [
        ":portable_cases",
        ":reckless_kernels",
        ":trainer_cases",
        "//tests/cuda/model",
    ],
)

ARCHITECTURES = [
    "80",
    "90",
    "100",
]

[
    [
        nvcc(
            name = "ptx_" + architecture,
            src = "kernels.cu",
            out = "kernels_%s.ptx" % architecture,
            flags = [
                "-arch=sm_" + architecture,
                "-ptx",
            ],
            tags = ["manual"],
            deps = KERNEL_DEPS,
        ),
        nvcc(
            name = "cubin_" + architecture,
            src = "kernels_%s.ptx" % architecture,
            out = "kernels_%s.cubin" % architecture,
            flags = [
                "-arch=sm_" + architecture,
                "-cubin",
                "-Xptxas=-warn-spills,-warn-lmem-usage,-Werror",
            ],
            tags = ["manual"],
        ),
    ]
    for architecture in ARCHITECTURES
]

sh_test(
    name = "kernel_shape_test",
    size = "small",
    srcs = ["kernel_shape_test.sh"],
    args = ["$(rootpath :kernels_%s.ptx)" % architecture for architecture in ARCHITECTURES],
    data = [":kernels_%s.%s" % (a, kind) for a in ARCHITECTURES for kind in [
        "cubin",
        "ptx",
    ]],
    tags = ["manual"],
    visibility = ["//tests:__pkg__"],
)

# These are the very objects of //examples/cuda:train, with the model in place of CUDA's libraries.
cc_binary(
    name = "example_on_model",
    deps = [
        "//examples/cuda:program",
        "//tests/cuda/model",
    ],
)

sh_test(
    name = "example_test",
    size = "medium",
    srcs = ["example_test.sh"],
    args = [
        "$(rootpath :example_on_model)",
        "$(rootpath //examples/cuda:train)",
    ],
    data = [
        ":example_on_model",
        "//examples/cuda:train",
    ],
    tags = ["unsanitized"],
)

sh_test(
    name = "compile_test",
    size = "medium",
    srcs = ["compile_test.sh"],
    args = [NVCC],
    data = [
        "//:headers",
        "//examples/policies:sources",
        "@ddp_cuda//:headers",
    ],
    tags = ["unsanitized"],
)
