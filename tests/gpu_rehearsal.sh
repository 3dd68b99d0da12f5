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

# The sandbox's files go with it, so the report is printed. runsc would write over a file's earlier
# lines, and makes a pipe non-blocking.
inside='
  python3 -c "import os; os.set_blocking(1, True)"
  python3 tests/gpu_check.py --stand-in "$@" 2>&1
  status=$?
  cat build/gpu-check/report.md
  exit $status'
runsc --root "$scratch/state" --network=none --ignore-cgroups do \
  env PATH="$machine/bin:$scratch/bin" bash -c "$inside" - "$@" 2>&1 | cat
