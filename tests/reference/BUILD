exports_files(
    glob([
        "*.safetensors",
        "*.txt",
    ]),
    visibility = ["//tests:__subpackages__"],
)
