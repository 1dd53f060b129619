BIN := .venv/bin
INSTALLED := .venv/.installed
TRAIN_INSTALLED := .tools/train/.installed
PYTEST := $(BIN)/pytest --numprocesses=3 --dist=loadfile -p no:benchmark

.PHONY: install test test-release lint stubs reference demo train nemo-rl bench chaos gym-sweep constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt scripts/install.sh tests/sources/harbor/requirements.txt
	scripts/install.sh
	touch $@

test: lint
	scripts/promtool.sh
	$(PYTEST) -m "not release"

test-release: install
	scripts/browser.sh
	scripts/iproute2.sh
	scripts/containers.sh
	$(PYTEST) -m release

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/buf lint

stubs: install
	scripts/stubs.sh

reference: install
	$(BIN)/python scripts/reference.py

demo: install
	$(BIN)/python -m examples.demo

$(TRAIN_INSTALLED): pyproject.toml examples/train/requirements.txt examples/train/constraints.txt scripts/install_train.sh
	scripts/install_train.sh
	touch $@

train: $(TRAIN_INSTALLED)
	.tools/train/bin/python -m examples.train $(SEED:%=--seed=%) $(FAULTS:%=--faults=%)

nemo-rl: install
	$(BIN)/python -m examples.nemo_rl_check "$$NEMO_RL" --venv "$$NEMO_RL_VENV"

bench: install
	scripts/containers.sh podman runc
	$(BIN)/pytest bench

chaos: install
	scripts/iproute2.sh
	scripts/containers.sh
	GRPC_VERBOSITY=NONE $(BIN)/python -m tests.chaos

gym-sweep: install
	scripts/iproute2.sh
	$(BIN)/python -m tests.gym_sweep

constraints: install
	$(BIN)/uv pip compile --quiet --no-header --no-annotate --all-extras --group dev pyproject.toml -o constraints.txt
