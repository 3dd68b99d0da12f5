#!/usr/bin/env bash
# Runs the GPU check over the stand-in as a GPU machine would: in gVisor, with no network and no make.
# The first argument is an environment with that machine's packages. The rest are the check's.
set -euo pipefail
cd "$(dirname "$0")/.."
machine=$(realpath "$1")
shift

scratch=$(mktemp -d -p /var/tmp)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/bin"
ln -s /usr/bin/* "$scratch/bin"
rm -f "$scratch"/bin/{make,gmake}

# The sandbox's files go with it, so the report is printed. A pipe keeps the lines in order.
runsc --root "$scratch/state" --network=none --ignore-cgroups do \
  env PATH="$machine/bin:$scratch/bin" bash -c \
  'python3 tests/gpu_check.py --stand-in "$@"; status=$?; cat build/gpu-check/report.md; exit $status' \
  - "$@" 2>&1 | cat
