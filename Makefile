PYTHON ?= python3
VENV ?= .venv
MODELS ?= $(HOME)/.cache/onnxc-models
BIN := $(VENV)/bin

.PHONY: demo test lint bench models conformance conformance-cuda gpu-check gpu-pack fuzz

demo: $(VENV)/has-onnxc
	$(BIN)/python docs/examples/demo.py $(if $(MODEL),"$(MODEL)")

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto

# mypy and import-linter need the four source folders as one package, so they read a built copy.
lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/python -m pip install --quiet --no-deps --target build/lint .
	cd build/lint && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml -p onnxc
	cd build/lint && PYTHONPATH=. $(abspath $(BIN))/lint-imports --config ../../pyproject.toml

# It resumes if it is cut off. For example: make bench BENCH="models --only minilm", or BENCH=--help.
bench: $(VENV)/has-bench
	$(BIN)/python bench --models "$(MODELS)" $(BENCH)

# The models that `make bench` times if they are there. This downloads their weights.
models:
	$(PYTHON) -m venv $(VENV)/export
	$(VENV)/export/bin/python -m pip install --quiet -r bench/models/requirements.txt
	$(VENV)/export/bin/python bench/models all --out "$(MODELS)"
	$(VENV)/export/bin/python bench/models/samples.py "$(MODELS)"

conformance: $(VENV)/has-test
	PYTHONPATH=tests $(BIN)/python tests/conformance/node_tests.py --engine compiled

conformance-cuda: $(VENV)/has-test $(VENV)/has-cuda
	PYTHONPATH=tests $(BIN)/python tests/conformance/node_tests.py --engine cuda-emulator --way given

# This installs nothing. For example: make gpu-check GPU_CHECK="probe kernels --out results"
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) bench/gpu_check.py $(GPU_CHECK)

# A folder in which `make gpu-check` runs on a machine with no network.
gpu-pack: $(VENV)/has-test $(VENV)/has-cuda
	PYTHONPATH=bench $(BIN)/python -m gpu.pack $(GPU_PACK)

# For example: make fuzz FUZZ="--jobs 2 --results fuzz.jsonl". FUZZ=--help lists the options.
fuzz: $(VENV)/has-test
	PYTHONPATH=tests $(BIN)/python -m fuzz $(FUZZ)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-onnxc: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
