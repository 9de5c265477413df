# shellcheck shell=bash
# Installs tools into a cache folder, once and without root. Source it from the project's root.
# Each function prints the folder that it installed into.

# cached_environment KIND KEY INSTALLER...: runs `INSTALLER... FOLDER` unless that was done for KEY.
cached_environment() {
  local kind=$1 checksum folder
  checksum=$(cksum <<<"$2")
  folder=${DDP_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/ddp}/$kind-${checksum%% *}
  shift 2
  if [[ ! -e $folder/.complete ]]; then
    mkdir -p "${folder%/*}" || return
    (
      flock 9
      [[ -e $folder/.complete ]] && exit
      echo "Installing into $folder, once." >&2
      rm -rf "$folder" && "$@" "$folder" >&2 && touch "$folder/.complete"
    ) 9>"$folder.lock" || return
  fi
  echo "$folder"
}

install_from_conda_forge() {
  local tool
  for tool in micromamba mamba conda; do
    command -v "$tool" >/dev/null || continue
    "$tool" create --yes --quiet --prefix "${*: -1}" --override-channels -c conda-forge "${@:1:$#-1}"
    return
  done
  echo "Cannot install ${*:1:$#-1}: install micromamba (one file, no root) and run this again."
  return 1
}

install_python_packages() {
  python3 -m venv "$1" && "$1/bin/pip" install --quiet --no-compile --requirement tools/requirements.txt
}

# conda_environment PACKAGE...
conda_environment() { cached_environment tools "$*" install_from_conda_forge "$@"; }

# Bazel, and the header-only libraries.
build_environment() {
  conda_environment "bazel=$(<.bazelversion)" eigen=3.4.0 doctest=2.4.12 cli11=2.6.2 nlohmann_json=3.12.0
}

# A CMake that is new enough for CUDA.
cmake_environment() { conda_environment cmake=4.1.2; }

# The oldest libtorch that ddp supports, without CUDA.
old_torch_environment() { conda_environment 'libtorch=2.7.1=cpu*'; }

# From version 22 on, clang-tidy skips the system's headers, which were most of its work.
clang_tidy_environment() { conda_environment clang-tools=22.1.0 clang=22.1.0; }

mpi_environment() { conda_environment openmpi=5.0.11; }

python_environment() {
  cached_environment python "$(<tools/requirements.txt)" install_python_packages
}

# A folder for PYTHONPATH. Only the check of a published ResNet needs it.
timm_environment() {
  local python packages=(timm==1.0.32 torchvision==0.29.2)
  python=$(python_environment) &&
    cached_environment timm "${packages[*]}" "$python/bin/pip" install --quiet --no-deps "${packages[@]}" --target
}

# The libtorch inside the PyTorch package.
torch_environment() {
  local python
  python=$(python_environment) && compgen -G "$python/lib/python*/site-packages/torch"
}
