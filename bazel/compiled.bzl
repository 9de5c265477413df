"""Generates the sources of the compiled core from the library's .ipp files."""

def _source(name, files):
    """Writes the file `name`, which only includes `files`, and returns that name."""
    native.genrule(
        name = name.replace("/", "_").replace(".", "_"),
        outs = [name],
        cmd = "printf '#include \"%s\"\\n' " + " ".join([file.removeprefix("include/") for file in files]) + " > $@",
        visibility = ["//visibility:private"],
    )
    return name

# buildifier: disable=unnamed-macro
def host_sources(files):
    """Generates one source for each top-level folder, so that the folders compile in parallel.

    cmake/ddp-compiled.cmake groups the files in the same way.

    Args:
      files: The paths of .ipp files below include/ddp.

    Returns:
      The names of the sources.
    """
    folders = {}
    for file in files:
        folders.setdefault(file.split("/")[2], []).append(file)
    return [_source("core/%s.cpp" % folder, members) for folder, members in folders.items()]

# buildifier: disable=unnamed-macro
def cuda_sources(files):
    """Generates one .cu file for each .ipp file, and returns their names."""
    return [_source("core/%s.cu" % file.split("/")[-1].removesuffix(".ipp"), [file]) for file in files]
