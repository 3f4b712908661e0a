# Each target first creates .venv and installs what it needs. docs/install.md shows how to install without make.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt
BUILD_INPUTS := pyproject.toml constraints.txt setup.py $(wildcard csrc/*.* csrc/*/*.h csrc/*/*.cpp)
DEMO_RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo install test lint reference benchmark sanitize fuzz check-gpu scatter

demo: install
	$(BIN)/stratformer train experiment=demo run_dir=$(DEMO_RUN)
	$(BIN)/python -m stratformer.data.demo $(DEMO_RUN)/rooms
	$(BIN)/stratformer predict $(DEMO_RUN)/checkpoints/best.ckpt $(DEMO_RUN)/rooms/test/room_00.ply -o $(DEMO_RUN)/labelled.ply
	$(BIN)/stratformer view $(DEMO_RUN)/labelled.ply --checkpoint $(DEMO_RUN)/checkpoints/best.ckpt

install: .venv/installed

# One process per core, each on one thread: the tests are many and small.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/installed-dev
	$(BIN)/python scripts/reference.py

benchmark: .venv/installed-dev scatter
	$(BIN)/python scripts/benchmarks/run.py $(ARGS)

sanitize: .venv/installed-dev
	$(BIN)/python scripts/sanitize.py

# Ten minutes for each parser, unless ARGS="--minutes N".
fuzz: .venv/installed-dev
	$(INSTALL) atheris
	for parser in ply pcd text las; do $(BIN)/python -m scripts.fuzz.run $$parser $(ARGS) || exit 1; done

check-gpu: .venv/installed-dev
	$(BIN)/python scripts/check_gpu.py

# torch-scatter compiles against the installed torch, for some minutes the first time.
scatter: .venv/installed-dev
	$(INSTALL) --no-build-isolation torch-scatter

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip

.venv/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) -e ".[test,lint,benchmark,triton]"
	touch $@ .venv/installed
