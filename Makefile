PYTHON ?= python3
BIN := .venv/bin
CLIENTS := openai_agents pydantic_ai langchain livekit pipecat vercel

.PHONY: install demo test test-clients test-live record-vllm lint reference site bench

install: .venv/.base

demo: .venv/.base
	@$(BIN)/thinkclock demo

# Each worker has a core. Threads that shared one would spin, and slow a model tenfold.
test: export OMP_NUM_THREADS = 1
test: export LLAMA_ARG_THREADS = 1
test: .venv/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal $(ONLY)

test-clients: .venv/.dev $(CLIENTS:%=.venv/clients/%/.installed)
	$(BIN)/pytest -q -n auto --maxprocesses 4 tests/clients

test-live: .venv/.dev
	$(BIN)/pytest -q -m live --timeout 3600 $(ONLY)

# What the server sends goes into tests/data/vllm, which `make test` replays.
record-vllm: .venv/.dev
	RECORD_VLLM=1 $(BIN)/pytest -q -m live --timeout 3600 tests/vllm -k test_case

# mypy checks the examples of docs/python.md with the source, whose analysis they then share.
lint: .venv/.dev site
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/python docs/examples.py .venv
	$(BIN)/mypy src .venv/examples
	$(BIN)/lint-imports

reference: .venv/.dev
	$(BIN)/python docs/reference/generate.py

site: .venv/.dev
	$(BIN)/mkdocs build --strict

bench: .venv/.dev .venv/litellm/bin/litellm
	$(BIN)/python -m benchmarks $(ONLY) $(if $(RESUME),--resume)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	@touch $@ .venv/.base

# LiteLLM pins its own SDK versions, so it gets an environment of its own.
.venv/litellm/bin/litellm: | $(BIN)/python
	$(PYTHON) -m venv .venv/litellm
	.venv/litellm/bin/pip install -q 'litellm[proxy]'

# So do the client frameworks. `make test` runs those that are installed.
PACKAGES_openai_agents := openai-agents
PACKAGES_pydantic_ai := 'pydantic-ai-slim[openai,anthropic]'
PACKAGES_langchain := langchain langchain-openai langchain-anthropic
PACKAGES_livekit := 'livekit-agents[openai,anthropic]'
PACKAGES_pipecat := 'pipecat-ai[openai,anthropic]'

.venv/clients/%/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile $(PACKAGES_$*)
	@touch $@

.venv/clients/vercel/.installed:
	npm install --silent --prefix $(@D) ai @ai-sdk/openai @ai-sdk/anthropic zod
	@touch $@
