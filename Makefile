PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder
FLOORS := .bench/floors
OTHER := .bench/other-python
SERVER := '.[cloud,genai,gguf,litert,opencv,otel,piper,tensorflow]'
PROTOS := src/tensorgate/core/protos

.PHONY: demo test test-all test-floors test-python fuzz lint bench soak protos schema

demo: .venv/installed
	$(BIN)/python examples/digits/demo.py

test: .venv/installed-dev
	$(PYTEST) -m "not system and not exhaustive" $(ARGS)

test-all: .venv/installed-dev
	$(PYTEST) $(ARGS)

# The server gets the lowest version of each dependency that pyproject.toml allows. Clients stay in .venv.
test-floors: .venv/installed-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(FLOORS)
	$(BIN)/uv pip install --quiet --python $(FLOORS)/bin/python --resolution lowest-direct --editable $(SERVER)
	TEST_SERVER_PYTHON=$(abspath $(FLOORS))/bin/python $(BIN)/pytest $(or $(ARGS),tests/test_dependencies.py)

# The server runs on the interpreter SERVER_PYTHON, which may get later versions of the dependencies.
test-python: .venv/installed-dev
	$(BIN)/uv venv --quiet --clear --python $(or $(SERVER_PYTHON),python3.13) $(OTHER)
	$(BIN)/uv pip install --quiet --python $(OTHER)/bin/python --constraint constraints.txt --editable $(SERVER)
	TEST_SERVER_PYTHON=$(abspath $(OTHER))/bin/python $(BIN)/pytest \
		$(or $(ARGS),tests/test_dependencies.py -k "not at_its_floor")

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

fuzz: .venv/installed-dev
	$(BIN)/python -m fuzz $(ARGS)

soak: .venv/installed-dev
	$(BIN)/python -m soak $(ARGS)

schema:
	$(BIN)/python -m tensorgate.config.ovms.schema > docs/config.schema.json

protos: $(patsubst %.proto,%.binpb,$(wildcard $(PROTOS)/*.proto))

$(PROTOS)/kserve.binpb: $(PROTOS)/triton_config.proto
$(PROTOS)/tfserving.binpb: $(PROTOS)/tensorflow.proto
$(PROTOS)/%.binpb: $(PROTOS)/%.proto
	$(BIN)/python -m grpc_tools.protoc -I$(PROTOS) --include_imports --descriptor_set_out=$@ $*.proto

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# pip's resolver does not cope with all the test clients at once.
.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/installed
