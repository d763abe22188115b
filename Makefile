# Each command installs what it needs: Python packages into .venv, the rest into ~/.cache/tandem.
# docs/internals/sandbox.md has the details.

PYTHON ?= $(firstword $(shell command -v python3.11) python3)
ENGINE ?= llamacpp
NODES ?= 1
# The tests mostly wait, so more workers than cores pay off.
WORKERS ?= 4
# What `make test`, `test-unit` and `test-nodes` run. .ci/run sets all three.
TEST_MARKS ?= not vllm and not long
UNIT_TESTS ?= tests/unit tests/compat/unit
NODE_MARKS ?=

BIN := .venv/bin
VENV := .venv/.installed
PYTEST := $(BIN)/pytest $(PYTEST_ARGS)
PARALLEL := -n $(WORKERS) --dist worksteal --durations 25
# What the image holds: the package with its data plane compiled. COMPILED=0 runs the sources instead.
AS_SHIPPED := PYTHONPATH="$$($(BIN)/python -m sandbox.install.native)" && export PYTHONPATH &&

# The tests start Python hundreds of times. With no bytecode, each start would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help demo up down test test-unit test-cluster test-nodes test-upgrade test-vllm test-gpu test-image test-tutorial generate test-sglang test-triton test-recipes test-kserve lint bench bench-operator bench-scaling soak

help: ## List the commands
	@sed -n 's/^\([a-z-]*\):.*## /make \1\t/p' Makefile | expand -t 21

demo: $(VENV) ## Serve a model on a local cluster, then clean up. ENGINE=vllm for vLLM
	@exec $(BIN)/python -m sandbox demo --engine $(ENGINE) --nodes $(NODES)

up: $(VENV) ## Keep such a cluster, reachable from your shell. NODES=3 for three nodes
	@exec $(BIN)/python -m sandbox up --engine $(ENGINE) --nodes $(NODES)

down: $(VENV) ## Remove it
	@exec $(BIN)/python -m sandbox down

test: $(VENV) ## Unit, contract, integration and end-to-end tests, except the longest
	$(AS_SHIPPED) exec $(PYTEST) $(PARALLEL) -m "$(TEST_MARKS)" tests/e2e tests/compat tests/integration tests/contract tests/unit

test-unit: $(VENV) ## Only the tests that start no process
	exec $(PYTEST) -q $(UNIT_TESTS)

test-cluster: $(VENV) test-nodes ## The longest end-to-end tests, which `make test` leaves out, and test-nodes
	$(AS_SHIPPED) exec $(PYTEST) $(PARALLEL) -m long tests/e2e

test-nodes: $(VENV) ## Lost and drained nodes, placement and a DNS outage, on three nodes
	$(AS_SHIPPED) exec $(PYTEST) -rP -m "$(NODE_MARKS)" tests/nodes

test-upgrade: $(VENV) ## Upgrade from each recorded release under load. Builds them from git history
	$(AS_SHIPPED) exec $(PYTEST) -s tests/upgrade

test-vllm: $(VENV) ## Contract and end-to-end tests on real vLLM
	$(AS_SHIPPED) exec $(PYTEST) -v -m vllm tests/contract tests/vllm

test-gpu: MANIFEST ?= tests/gpu/manifests/$(if $(filter file,$(origin ENGINE)),vllm,$(ENGINE)).yaml
test-gpu: $(VENV) ## Contract, hand-off, stall and rollout tests on your own cluster. ENGINE=, MANIFEST=, CONTEXT=
	exec $(PYTEST) tests/gpu -v -s --timeout=0 --manifest="$(MANIFEST)" --context="$(CONTEXT)"

test-sglang: $(VENV) ## Rendered command lines through SGLang's own parser. Installs 2 GB
	exec $(PYTEST) tests/upstream/test_sglang_parser.py

test-triton: $(VENV) ## Filled templates through Triton's schema. TRITON_TEMPLATES=a copy of /app/all_models
	$(if $(TRITON_TEMPLATES),,$(error Set TRITON_TEMPLATES to a copy of /app/all_models from Triton's image))
	exec $(PYTEST) tests/upstream/test_triton_templates.py

test-recipes: $(VENV) ## vLLM's recipes as InferenceServices. RECIPES=a checkout of vllm-project/recipes
	$(if $(RECIPES),,$(error Set RECIPES to a checkout of github.com/vllm-project/recipes))
	exec $(PYTEST) -q -s tests/upstream/test_vllm_recipes.py

test-kserve: $(VENV) ## KServe's samples through `tandem import`. KSERVE=a checkout of kserve/kserve
	$(if $(KSERVE),,$(error Set KSERVE to a checkout of github.com/kserve/kserve))
	exec $(PYTEST) -q -s tests/upstream/test_kserve_samples.py

test-image: $(VENV) ## Build the Dockerfile with buildah, and serve a model with that image
	exec $(PYTEST) tests/image

test-tutorial: $(VENV) ## Run the commands of docs/tutorial.md
	exec $(PYTEST) tests/tutorial

generate: $(VENV) ## Write the CRD, its reference and schema, and the plain manifest, from the models and the chart
	$(BIN)/python -m tandem.api.crd > crds/inferenceservices.serving.tandem.dev.yaml
	$(BIN)/python -m tandem.api.crd InferenceEndpoint > crds/inferenceendpoints.serving.tandem.dev.yaml
	$(BIN)/python -m tandem.api.reference docs/reference/resource.md
	$(BIN)/tandem schema > schema/inferenceservice.json
	$(BIN)/python -m sandbox.manifest > deploy/tandem.yaml

lint: $(VENV) ## ruff, mypy, import-linter, actionlint and helm lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m sandbox actionlint .github/workflows/*.yaml
	$(BIN)/python -m sandbox helm lint --strict charts/tandem --set image.repository=localhost/tandem

bench: $(VENV) ## Tandem beside vllm-router, sglang-router, smg and HAProxy. BENCH_ARGS=--help for choices
	@exec $(BIN)/python -m bench $(BENCH_ARGS)

bench-operator: $(VENV) ## The operator at 100 and 1,000 services, on a real API server. BENCH_ARGS=--help for choices
	@exec $(BIN)/python -m bench.operator $(BENCH_ARGS)

bench-scaling: $(VENV) ## Pools that are sized for latency targets, in virtual time. BENCH_ARGS="--traces FOLDER"
	@exec $(BIN)/python -m bench.scaling $(BENCH_ARGS)

soak: $(VENV) ## Ten minutes of streams while pods are frozen, killed and deleted. NODES=3 loses and drains nodes too
	@$(AS_SHIPPED) exec $(BIN)/python -m bench.soak --nodes $(NODES) $(SOAK_ARGS)

$(VENV): requirements-dev.txt pyproject.toml
	@exec $(PYTHON) sandbox/bootstrap.py .venv
	@touch $@
