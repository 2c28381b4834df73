PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet -c constraints.txt

.PHONY: test slow-test gpu-test cluster-test lint docs demo bench bench-memory bench-scale bench-mesh crash-test grid-test mesh-test oldest-test newest-test clients-test

# torch goes first, so that nothing else chooses its version. torch-harmonics asks for a newer torch than it needs.
# pip would compile on one core. Like pip, this passes over the files that do not compile.
$(VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --no-compile torch
	$(PIP) --no-compile -e '.[dev]'
	$(PIP) --no-compile --no-deps torch-harmonics
	$(BIN)/python -m compileall -qq -j 0 -x '/tests/' $(VENV)/lib || true
	touch $@

$(VENV)/bench-ready: $(VENV)/ready
	$(PIP) -e '.[bench]'
	touch $@

# Hundreds of processes import Lite, and the environment may forbid them to cache its bytecode.
test: lint docs
	$(BIN)/python -m compileall -q lite strategies
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n 2 --dist loadfile -q -m 'not slow'

# The tests are offline, so their one pretrained model comes first.
slow-test: $(VENV)/ready
	$(BIN)/hf download --quiet distilbert/distilgpt2 config.json model.safetensors
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n 2 --dist loadfile -q -m slow

# Apart from the others, because a process that has started CUDA cannot fork.
gpu-test: $(VENV)/ready
	$(BIN)/pytest -q -m gpu

# Real SLURM and MPI, on machines made of namespaces. It needs root.
cluster-test: $(VENV)/ready
	sh tests/cluster/install.sh
	LITE_TEST_CLUSTER=1 $(BIN)/pytest -v --timeout 1200 -n 3 --dist loadfile tests/cluster $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy lite strategies
	$(BIN)/lint-imports

docs: $(VENV)/ready
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

demo: $(VENV)/ready
	$(BIN)/python examples/digits.py --accelerator cpu --devices 2

bench: $(VENV)/bench-ready
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.lengths $(ARGS)

bench-memory: $(VENV)/ready
	$(BIN)/python -m benchmarks.memory $(ARGS)
	$(BIN)/python -m benchmarks.large_model

bench-scale: $(VENV)/ready
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-mesh: $(VENV)/ready
	$(BIN)/python -m benchmarks.meshes $(ARGS)
	$(BIN)/python -m benchmarks.experts $(ARGS)
	$(BIN)/python -m benchmarks.contexts

crash-test: $(VENV)/ready
	LITE_TEST_FAULTS=10000 $(BIN)/pytest -q -s --timeout 3600 tests/checkpoint/test_damage.py
	LITE_TEST_KILLS=1000 $(BIN)/pytest -q -s --timeout 7200 tests/checkpoint/test_crashes.py

grid-test: $(VENV)/ready
	LITE_TEST_FULL_SIZE=1 $(BIN)/pytest -q -s --timeout 3600 tests/strategies/grid/test_disco.py

mesh-test: $(VENV)/ready
	LITE_TEST_MESHES=1 $(BIN)/pytest -q -n 2 --dist loadfile \
		tests/conformance/test_meshes.py tests/examples/test_finetune_lm.py \
		tests/conformance/test_experts.py tests/strategies/test_experts.py tests/test_balancing_loss.py \
		tests/conformance/test_context.py tests/check/test_meshes.py \
		$(addprefix tests/strategies/test_,mesh_strategy.py model_parallel.py tensor.py pipeline_meshes.py)

# torch_xla 2.9 needs torch 2.9, which is also the oldest that Lite supports. It replaces parts of torch that the core
# suite compares Lite with, so USE_TORCH_XLA=0 keeps PEFT and transformers from importing it there.
OLDEST ?= .venv-oldest
oldest-test:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet torch==2.9.1 'torch_xla==2.9.*'
	$(OLDEST)/bin/pip install --quiet $(CORE_PACKAGES)
	PJRT_DEVICE=CPU $(OLDEST)/bin/pytest -q tests/test_tpu.py
	USE_TORCH_XLA=0 CUDA_VISIBLE_DEVICES= $(OLDEST)/bin/pytest $(CORE_OPTIONS) $(CORE_TESTS)

NEWEST ?= .venv-newest
newest-test:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet torch==2.14.1
	$(NEWEST)/bin/pip install --quiet $(CORE_PACKAGES)
	CUDA_VISIBLE_DEVICES= $(NEWEST)/bin/pytest $(CORE_OPTIONS) $(CORE_TESTS)

# Other people's programs on Lite. litgpt holds back versions that the other tests need, so it is kept apart.
CLIENTS ?= .venv-clients
$(CLIENTS)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet -c constraints.txt torch
	$(CLIENTS)/bin/pip install --quiet -e '.[safetensors,tensorboard]' hypothesis pytest pytest-timeout \
		litgpt==0.5.13 lightning==2.6.6 peft datasets hydra-core wandb mlflow requests
	touch $@

clients-test: $(CLIENTS)/ready
	LITE_TEST_CLIENTS=1 CUDA_VISIBLE_DEVICES= $(CLIENTS)/bin/pytest -q --timeout 900 tests/clients \
		'tests/test_adapters.py::test_every_private_name_exists[lite.integrations.lightning]' \
		'tests/test_adapters.py::test_every_private_name_exists[lite.integrations.mlflow]' \
		'tests/test_adapters.py::test_every_private_name_exists[lite.integrations.wandb]'

# The core suite: all that needs no engine but torch's own.
CORE_PACKAGES := -e '.[safetensors,tensorboard]' datasets hypothesis peft pytest pytest-timeout pytest-xdist schedulefree torchmetrics transformers
CORE_OPTIONS := -q -n 2 --dist loadfile -k 'not deepspeed and not ddp_sharded'
CORE_TESTS := $(addprefix tests/,conformance data checkpoint wrappers loggers strategies/test_ddp.py \
	collectives/test_ops.py collectives/test_hangs.py launch/test_starting.py test_precision.py test_accumulate.py)
