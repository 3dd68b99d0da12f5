"""Compiles the stand-in's libraries on first use, into build/standin/<hash of the inputs>/."""

import fcntl
import functools
import hashlib
import importlib.metadata
import os
import re
import subprocess
import sysconfig
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
CACHE = PACKAGE.parents[1] / "build" / "standin"
FLAGS = ["-std=c++17", "-O2", "-ftree-vectorize", "-Wall", "-Wextra", "-fvisibility=hidden"]


@functools.cache
def driver():
    sources = sorted((PACKAGE / "driver").glob("*.cpp"))
    return _library("libcuda.so.1", sources, ["-pthread", "-ldl"])


@functools.cache
def driver_functions():
    """The entry points that obey injected faults and stalls."""
    code = "".join(file.read_text() for file in (PACKAGE / "driver").glob("*.cpp"))
    return set(re.findall(r"^CUresult (cu[^_(]+)[^{]*\{\s*return enter\(", code, re.MULTILINE))


def cupy_seam():
    return _seam("cupy", ["-isystem", sysconfig.get_path("include")])


def torch_seam(site_packages):
    """Its headers come from the nvidia-cuda-crt wheel as well. CUDA 12 has other structures."""
    cuda12 = site_packages / "nvidia" / "cuda_runtime" / "include"
    return _seam("torch", [f"-I{cuda12}"] if cuda12.exists() else [])


def nvml():
    return _library("libnvidia-ml.so.1", [PACKAGE / "seams" / "nvml.cpp"], [])


def _seam(name, options):
    linking = [f"-L{driver().parent}", f"-l:{driver().name}"]
    return _library(f"{name}_seam.so", [PACKAGE / "seams" / f"{name}.cpp"], [*options, *linking])


def _library(name, sources, options):
    wheel = importlib.metadata.distribution("nvidia-cuda-runtime")
    headers = wheel.locate_file("nvidia/cu13/include")
    options = [*FLAGS, *options]

    digest = hashlib.sha256(repr([name, wheel.version, options]).encode())
    for file in [*sources, *sorted(sources[0].parent.glob("*.h"))]:
        digest.update(file.read_bytes())
    library = CACHE / digest.hexdigest()[:16] / name

    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with open(library.parent / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(library, sources, ["-isystem", headers, *options])
    return library


def _compile(library, sources, options):
    # As one translation unit, which builds several times faster than one for each file.
    unit = "".join(f'#include "{source}"\n' for source in sources)
    partial = library.with_name("partial")
    command = [os.environ.get("CXX", "c++"), "-x", "c++", "-", "-o", partial, "-shared", "-fPIC"]
    command += [f"-Wl,-soname,{library.name}", "-Wl,-Bsymbolic", *options]
    result = subprocess.run(command, input=unit, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"could not build {library.name}:\n{result.stderr}")
    partial.rename(library)
