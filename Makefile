# Every target sets up what it needs in .venv. None needs root, a GPU or a running daemon.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UV := build/uv/bin/uv --quiet --no-python-downloads
NEWEST_TORCH := 2.14.1
TORCH ?= $(NEWEST_TORCH)
TORCH_CUDA := .venv-torch-cuda$(addprefix -,$(filter-out $(NEWEST_TORCH),$(TORCH)))
# A typical GPU machine: its packages, its Python and its PyTorch.
MACHINE := .venv-gpu-machine
MACHINE_PYTHON := 3.12
MACHINE_SITE := lib/python$(MACHINE_PYTHON)/site-packages
MACHINE_TORCH := $(shell sed -n 's/^torch==//p' requirements/gpu-machine.txt)
VLLM := .venv-vllm
SITE = lib/$(shell $(PYTHON) -c 'import sys; print("python%d.%d" % sys.version_info[:2])')/site-packages
NATIVE := CMakeLists.txt $(shell find client/native common/native -type f)
PUBLIC_V1 := client/memlease/v1
COMMON_V1 := common/memlease_common/v1
PROTOS := $(wildcard proto/memlease/v1/*.proto)
# One job more than there are cores, since tests also wait.
JOBS ?= $(shell nproc | awk '{print ($$1 < 8 ? $$1 + 1 : 8)}')
PARALLEL := -n $(JOBS) --dist worksteal
# Collecting tests/training loads PyTorch.
QUICKLY := $(PARALLEL) --ignore tests/training
# The extra that suits this machine's driver, if it has one.
CUDA_EXTRA := $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA Version: (1[23]).*/[cuda\1]/p')

.PHONY: demo environments test test-operations test-pytorch mutants test-torch-cuda test-vllm test-numpy test-slow test-systemd fuzz sanitize lint proto check-proto reference dist test-dist bench soak gpu-check gpu-wheels gpu-rehearsal clean

demo: $(VENV)/.product
	$(BIN)/memlease demo

# The tests install these as they need them. `make -j environments` installs them side by side.
environments: $(VENV)/.tests $(TORCH_CUDA)/.tests $(VLLM)/.tests $(MACHINE)/.ready

test: $(VENV)/.tests
	$(BIN)/pytest $(QUICKLY) -m 'not (operations or pytorch)' $(ARGS)
	$(BIN)/pytest tests/e2e -m alone $(ARGS)

test-operations: $(VENV)/.tests
	$(BIN)/pytest $(QUICKLY) -m operations $(ARGS)

test-pytorch: $(VENV)/.tests
	$(BIN)/pytest $(QUICKLY) -m pytorch $(ARGS)
	$(BIN)/pytest $(PARALLEL) tests/training $(ARGS)

test-numpy: $(VENV)/.tests
	$(BIN)/pytest -m numpy_suite $(ARGS)

# PyTorch's CUDA build takes 6 GB, so each version has an environment of its own.
test-torch-cuda: $(TORCH_CUDA)/.tests
	$(TORCH_CUDA)/bin/python -m pytest $(QUICKLY) -m torch_cuda $(ARGS)

# vLLM's workers run on the host, and then over the stand-in with PyTorch's CUDA build.
test-vllm: $(VLLM)/.tests $(TORCH_CUDA)/.tests
	$(VLLM)/bin/python -m pytest tests/e2e/test_vllm.py -m vllm $(ARGS)
	PYTHONPATH=$(abspath $(TORCH_CUDA))/$(SITE) \
	  $(VLLM)/bin/python -m pytest tests/e2e/test_vllm_on_gpus.py -m vllm $(ARGS)

test-slow: $(VENV)/.tests
	$(BIN)/pytest $(PARALLEL) -m slow $(ARGS)

# As root. It starts systemd in namespaces of its own.
test-systemd: $(VENV)/.tests
	$(BIN)/pytest -m systemd $(ARGS)

fuzz: $(VENV)/.tests
	$(BIN)/pip install --quiet atheris
	rm -rf build/corpus && mkdir -p build/corpus
	$(BIN)/python tests/fuzz.py -max_total_time=120 -max_len=70000 $(ARGS) build/corpus
	ls build/corpus | grep -c .  # Without coverage guidance, no input is ever kept.

mutants: $(VENV)/.tests
	$(BIN)/python tests/mutants.py $(ARGS)

sanitize:
	mkdir -p build
	for checks in address,undefined thread; do \
	  $(CXX) -std=c++17 -O1 -g -Wall -Wextra -Werror -pthread -fsanitize=$$checks \
	    -fno-sanitize-recover=all -Iclient/native client/native/heap*.cpp client/native/usage.cpp \
	    tests/native/heap_stress.cpp -o build/heap_stress && setarch -R build/heap_stress || exit 1; \
	done
	$(CXX) -std=c++17 -O1 -g -Wall -Wextra -Werror -fsanitize=address,undefined \
	  -fno-sanitize-recover=all -Icommon/native common/native/directory.cpp common/native/slab.cpp \
	  tests/native/table_fuzz.cpp -o build/table_fuzz && setarch -R build/table_fuzz

lint: $(VENV)/.tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: build/protoc/.ready
	$(call generate,.)

check-proto: build/protoc/.ready
	buf lint proto
	buf breaking proto --against proto/baseline.binpb
	rm -rf build/broken && cp -r proto build/broken  # The guard must notice a field's new number.
	sed -i 's/ kept_bytes = 2/ kept_bytes = 99/' build/broken/memlease/v1/lease.proto
	buf breaking build/broken --against proto/baseline.binpb | grep -q 'kept_bytes.* was deleted'
	rm -rf build/generated
	$(call generate,build/generated)
	for v1 in $(PUBLIC_V1) $(COMMON_V1); do \
	  diff -r -x __pycache__ -x __init__.py build/generated/$$v1 $$v1 || exit 1; \
	done

reference: $(VENV)/.tests
	$(BIN)/python docs/generate.py

# The wheel is built from the source distribution, which proves that complete.
dist: build/uv/.ready
	rm -rf dist && $(UV) build --python build/uv/bin/python

# It needs Python 3.11 to 3.14 and 3.14t on the PATH.
test-dist: dist $(VENV)/.tests
	$(BIN)/pytest $(PARALLEL) -m dist tests/release $(ARGS)

bench: $(VENV)/.tests
	$(BIN)/python benchmarks/run.py $(ARGS)

soak: $(VENV)/.tests
	$(BIN)/python benchmarks/run.py soak $(ARGS)

# For a machine with a GPU and no network: it uses the packages that $(PYTHON) has.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(ARGS)

# Run this where there is a network, for what such a machine often lacks.
gpu-wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest build/wheels \
	  --python-version $(MACHINE_PYTHON) --implementation cp --requirement requirements/gpu-check.txt \
	  $(foreach glibc,2014 _2_17 _2_27 _2_28,--platform manylinux$(glibc)_x86_64)

# As root, with gVisor's runsc on the PATH.
gpu-rehearsal: $(MACHINE)/.ready gpu-wheels
	tests/gpu_rehearsal.sh $(MACHINE) $(ARGS)

clean:
	rm -rf build $(VENV) .venv-torch-cuda* $(VLLM) $(MACHINE)

$(VENV)/.product: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.$(CUDA_EXTRA)'
	touch $@

$(VENV)/.tests: $(VENV)/.product $(wildcard requirements/*)
	$(BIN)/pip install --quiet --requirement requirements/dev.txt
	touch $@

$(TORCH_CUDA)/.tests: pyproject.toml $(NATIVE) $(wildcard requirements/*) $(TORCH_CUDA)/pyvenv.cfg
	$(TORCH_CUDA)/bin/pip install --quiet --requirement requirements/tests.txt torch==$(TORCH) \
	  --editable .
	touch $@

# It borrows the packages of .venv, memlease among them.
$(VLLM)/.tests: $(VENV)/.tests
	$(PYTHON) -m venv --clear --without-pip $(VLLM)
	echo 'import site; site.addsitedir("$(abspath $(VENV))/$(SITE)")' > $(VLLM)/$(SITE)/borrowed.pth
	$(VLLM)/bin/python -m pip install --quiet --no-compile --requirement requirements/vllm.txt
	$(VLLM)/bin/python -m pip install --quiet --no-compile --no-deps \
	  --requirement requirements/vllm-no-deps.txt
	touch $@

ifeq ($(TORCH),$(MACHINE_TORCH))
# It borrows the GPU machine's packages. CuPy looks for NVIDIA's libraries only in its own site.
$(TORCH_CUDA)/pyvenv.cfg: $(MACHINE)/.ready
	$(MACHINE)/bin/python -m venv $(TORCH_CUDA)
	echo $(abspath $(MACHINE))/$(MACHINE_SITE) > $(TORCH_CUDA)/$(MACHINE_SITE)/machine.pth
	ln -sfn $(abspath $(MACHINE))/$(MACHINE_SITE)/nvidia $(TORCH_CUDA)/$(MACHINE_SITE)/nvidia
else
$(TORCH_CUDA)/pyvenv.cfg:
	$(PYTHON) -m venv $(TORCH_CUDA)
endif

$(MACHINE)/.ready: requirements/gpu-machine.txt | build/uv/.ready
	$(UV) venv --clear --python $(MACHINE_PYTHON) $(MACHINE)
	$(UV) pip install --python $(MACHINE) --requirement $<
	touch $@

build/uv/.ready:
	$(PYTHON) -m venv build/uv
	build/uv/bin/pip install --quiet uv
	touch $@

# The last release whose code runs under any protobuf and grpcio, with no check of their versions.
build/protoc/.ready:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
	touch $@

# The messages go into memlease_common, which the daemon imports. The public memlease.v1 exports
# the same classes, and has the gRPC stubs.
define generate
	mkdir -p $(1)/$(PUBLIC_V1) $(1)/$(COMMON_V1)
	build/protoc/bin/python -m grpc_tools.protoc -Iproto --python_out=$(1)/client --pyi_out=$(1)/client $(PROTOS)
	build/protoc/bin/python -m grpc_tools.protoc -Iproto --grpc_python_out=$(1)/client \
	  $(shell grep -l '^service' $(PROTOS))
	mv $(1)/$(PUBLIC_V1)/*_pb2.py $(1)/$(PUBLIC_V1)/*_pb2.pyi $(1)/$(COMMON_V1)
	sed -i 's/^from memlease\.v1 /from memlease_common.v1 /' $(1)/$(COMMON_V1)/*_pb2.py*
	for name in $(notdir $(PROTOS:.proto=_pb2)); do \
	  echo "from memlease_common.v1.$$name import *" > $(1)/$(PUBLIC_V1)/$$name.py; \
	done
endef
