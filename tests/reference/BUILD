exports_files(
    glob(["*.txt"]),
    visibility = ["//tests:__subpackages__"],
)
