exports_files(
    glob([
        "*.safetensors",
        "*.txt",
    ]),
    visibility = ["//tests:__subpackages__"],
)

filegroup(
    name = "tokens",
    srcs = glob(["*.npy"]),
    visibility = ["//tests:__subpackages__"],
)
