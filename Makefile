# Every target sets up what it needs in .venv. None needs root, a GPU or a running daemon.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH_CUDA := .venv-torch-cuda
NATIVE := $(shell find client/native -type f)
PROTOS := $(wildcard proto/memlease/v1/*.proto)
# One job more than there are cores, since tests also wait. To collect tests/training loads PyTorch.
JOBS ?= $(shell nproc | awk '{print ($$1 < 8 ? $$1 + 1 : 8)}')
QUICKLY := -n $(JOBS) --dist worksteal --ignore tests/training
# The extra that suits this machine's driver, if it has one.
CUDA_EXTRA := $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA Version: (1[23]).*/[cuda\1]/p')

.PHONY: demo test test-operations test-pytorch mutants test-torch-cuda test-numpy test-slow test-systemd fuzz sanitize lint proto check-proto reference dist test-dist bench soak gpu-check gpu-wheels clean

demo: $(VENV)/.product
	$(BIN)/memlease demo

test: $(VENV)/.tests
	$(BIN)/pytest $(QUICKLY) -m 'not (alone or operations or pytorch)' $(ARGS)
	$(BIN)/pytest tests/e2e -m alone $(ARGS)

test-operations: $(VENV)/.tests
	$(BIN)/pytest $(QUICKLY) -m operations $(ARGS)

test-pytorch: $(VENV)/.tests
	$(BIN)/pytest $(QUICKLY) -m pytorch $(ARGS)
	$(BIN)/pytest tests/training $(ARGS)

test-numpy: $(VENV)/.tests
	$(BIN)/pytest -m numpy_suite $(ARGS)

# PyTorch's CUDA build takes 6 GB, so it has an environment of its own.
test-torch-cuda: $(TORCH_CUDA)/.tests
	$(TORCH_CUDA)/bin/pytest -m torch_cuda $(ARGS)

test-slow: $(VENV)/.tests
	$(BIN)/pytest -m slow $(ARGS)

# As root. It starts systemd in namespaces of its own.
test-systemd: $(VENV)/.tests
	$(BIN)/pytest -m systemd $(ARGS)

fuzz: $(VENV)/.tests
	$(BIN)/pip install --quiet atheris
	$(BIN)/python tests/fuzz.py -max_total_time=120 -max_len=70000 $(ARGS)

mutants: $(VENV)/.tests
	$(BIN)/python tests/mutants.py $(ARGS)

sanitize:
	mkdir -p build
	for checks in address,undefined thread; do \
	  $(CXX) -std=c++17 -O1 -g -Wall -Wextra -Werror -pthread -fsanitize=$$checks \
	    -fno-sanitize-recover=all -Iclient/native client/native/heap*.cpp client/native/ledger.cpp \
	    tests/native/heap_stress.cpp -o build/heap_stress && setarch -R build/heap_stress || exit 1; \
	done

lint: $(VENV)/.tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: build/protoc/.ready
	$(call generate,client)

check-proto: build/protoc/.ready
	buf lint proto
	buf breaking proto --against proto/baseline.binpb
	rm -rf build/broken && cp -r proto build/broken  # The guard must notice a field's new number.
	sed -i 's/ kept_bytes = 2/ kept_bytes = 99/' build/broken/memlease/v1/lease.proto
	buf breaking build/broken --against proto/baseline.binpb | grep -q 'kept_bytes.* was deleted'
	rm -rf build/generated && mkdir build/generated
	$(call generate,build/generated)
	diff -r -x __pycache__ -x __init__.py build/generated/memlease/v1 client/memlease/v1

reference: $(VENV)/.tests
	$(BIN)/python docs/generate.py

# The wheel is built from the source distribution, which proves that complete.
dist: build/uv/.ready
	rm -rf dist && build/uv/bin/uv build --quiet --no-python-downloads --python build/uv/bin/python

# It needs Python 3.11, 3.12 and 3.13 on the PATH.
test-dist: dist $(VENV)/.tests
	$(BIN)/pytest -m dist tests/release $(ARGS)

bench: $(VENV)/.tests
	$(BIN)/python benchmarks/run.py $(ARGS)

soak: $(VENV)/.tests
	$(BIN)/python benchmarks/run.py soak $(ARGS)

# For a machine with a GPU and no network: it uses the packages that $(PYTHON) has.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(ARGS)

# Run this where there is a network, for what such a machine often lacks.
gpu-wheels:
	$(PYTHON) -m pip download --no-deps --only-binary=:all: --dest build/wheels \
	  --requirement requirements/gpu-check.txt

clean:
	rm -rf build $(VENV) $(TORCH_CUDA)

$(VENV)/.product: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.$(CUDA_EXTRA)'
	touch $@

$(VENV)/.tests: $(VENV)/.product $(wildcard requirements/*)
	$(BIN)/pip install --quiet --requirement requirements/dev.txt
	touch $@

$(TORCH_CUDA)/.tests: pyproject.toml $(NATIVE) $(wildcard requirements/*)
	$(PYTHON) -m venv $(TORCH_CUDA)
	$(TORCH_CUDA)/bin/pip install --quiet --requirement requirements/torch-cuda.txt --editable .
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

define generate
	build/protoc/bin/python -m grpc_tools.protoc -Iproto --python_out=$(1) --pyi_out=$(1) $(PROTOS)
	build/protoc/bin/python -m grpc_tools.protoc -Iproto --grpc_python_out=$(1) \
	  $(shell grep -l '^service' $(PROTOS))
endef
