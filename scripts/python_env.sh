#!/usr/bin/env bash
# Makes the environment that builds and tests the Python package. Usage: python_env.sh FOLDER
# With `garage` after the folder, it only adds that S3 server to the environment.
set -euo pipefail
env=$1

# Installs the S3 server $1 from the package $2. In a folder of its own, it changes no other package.
install_server() {
  if [[ -x $env/$1/bin/$1 ]]; then
    :
  elif command -v micromamba >/dev/null; then
    echo "Installing with micromamba, into $env/$1: an S3 server to test against."
    micromamba create --quiet --yes --prefix "$(realpath "$env")/$1" --channel conda-forge "$2"
  else
    echo "Without micromamba there is no $1, and the tests against it are skipped."
  fi
}

if [[ ${2:-} == garage ]]; then
  install_server garage garage
  exit
fi

if [[ -x $env/bin/python ]]; then
  :
elif command -v micromamba >/dev/null; then
  echo "Installing with micromamba, into $env: Python, PyTorch for the CPU, and MPI."
  echo "That takes a few minutes, and prints nothing."
  micromamba create --quiet --yes --prefix "$(realpath -m "$env")" --channel conda-forge \
    python=3.12 pip numpy pytorch-cpu mpi4py mpich
else
  echo "Making $env. Without micromamba it gets no PyTorch or MPI, and their tests are skipped."
  scripts/install_packages.sh python3-venv python3-dev
  python3 -m venv "$env"
fi
install_server minio minio-server
# These libraries judge what Tonnage writes and decodes. They would bring a PyTorch of their own.
with_torch=()
if "$env/bin/python" -m pip show --quiet torch 2>/dev/null; then
  with_torch=(accelerate bitsandbytes compressed-tensors 'diffusers>=0.44,<0.45' 'lightning>=2.6,<2.7' peft 's3fs>=2026.1')
fi
PIP_ROOT_USER_ACTION=ignore "$env/bin/python" -m pip install --quiet --disable-pip-version-check \
  -r tests/python/requirements.txt "${with_torch[@]}"
cp tests/python/requirements.txt "$env"
