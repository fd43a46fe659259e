PYTHON ?= python3
IMAGE ?= trimtab:local
TRL ?= 1.12.0
BIN := $(CURDIR)/.venv/bin
ENV := .venv/installed
export PATH := $(BIN):$(CURDIR)/.tools/bin:$(PATH):$(CURDIR)/.tools/openenv/bin

.PHONY: demo test test-all quick lint tools pipeline kills lowest-check gpu-check image container-check cluster-check
.PHONY: bench bench-agreement bench-memory bench-data bench-rates bench-health

demo: $(ENV)
	test -f demo/trimtab.yaml || $(BIN)/trimtab init demo
	$(BIN)/trimtab run demo/trimtab.yaml

test: $(ENV)
	$(BIN)/pytest -n 2 --dist worksteal -m "not thorough"

test-all: $(ENV)
	$(BIN)/pytest -n 2 --dist worksteal

quick: $(ENV)
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" tests/gate/test_criteria.py tests/test_layout.py \
	    $(addprefix tests/,config data evaluation methods models preflight sampling scorers training)

lint: $(ENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The servers that tests start. Without them, those tests skip. OpenEnv needs an older `mcp` than trimtab does.
tools:
	micromamba create -qy -p $(CURDIR)/.tools -c conda-forge \
	    minio-server minio-client etcd kubernetes-server=1.34 kubernetes-client=1.34
	$(PYTHON) -m venv .tools/openenv
	.tools/openenv/bin/pip install -q fastapi 'fastmcp>=3,<4' requests uvicorn websockets
	.tools/openenv/bin/pip install -q --no-deps openenv==0.10.0

pipeline: $(ENV)
	$(BIN)/python -m pipelines.pipeline
	$(BIN)/python docs/reference.py

kills: $(ENV)
	TRIMTAB_REQUIRE_SERVERS=1 TRIMTAB_KILLS=17 $(BIN)/pytest -n 2 --dist worksteal -rP tests/runtime/test_kills.py

# The tests, with the lowest version of each dependency that pyproject.toml allows. It needs uv.
lowest-check:
	uv venv --clear --seed .lowest
	uv pip compile -q pyproject.toml --resolution lowest-direct --python .lowest --output-file .lowest/versions.txt
	uv pip install -q --python .lowest -c .lowest/versions.txt -e '.[dev]'
	PATH=$(CURDIR)/.lowest/bin:$(PATH) .lowest/bin/pytest -n 2 --dist worksteal

# It installs nothing, so that it runs on a bare GPU image.
gpu-check:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu_check

# DATA is the folder of the data. See docs/figures.md.
bench: $(ENV) .peers/$(TRL)/installed
	$(BIN)/python -m benchmarks.versus .peers/$(TRL) $(or $(DATA),$(error Set DATA to the folder of the data)) $(BENCH_FLAGS)

bench-rates: $(ENV)
	$(BIN)/python -m benchmarks.rates $(or $(REVIEWS),$(error Set REVIEWS to the folder of the data)) $(BENCH_FLAGS)

bench-health: $(ENV)
	$(BIN)/python -m benchmarks.health $(or $(PAIRS),$(error Set PAIRS to a file of pairs)) $(MODELS) $(BENCH_FLAGS)

bench-agreement: $(ENV) .peers/1.20.0/installed
	PYTHONPATH=.peers/1.20.0 $(BIN)/python -m benchmarks.agreement
	PYTHONPATH=.peers/1.20.0 $(BIN)/python -m benchmarks.agent_agreement

bench-memory: $(ENV)
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.training_memory
	$(BIN)/python -m benchmarks.sharding

bench-data: $(ENV)
	$(BIN)/python -m benchmarks.caching
	$(BIN)/python -m benchmarks.scaling

bench-nights bench-quantization: bench-%: $(ENV)
	$(BIN)/python -m benchmarks.$* $(or $(PAIRS),$(error Set PAIRS to a file of pairs))

bench-decoding bench-families bench-flywheel bench-gate bench-gradients bench-limits bench-startup bench-traces: bench-%: $(ENV)
	$(BIN)/python -m benchmarks.$*

image:
	docker build -f images/Dockerfile --target cpu -t $(IMAGE) $(BUILD_FLAGS) .

container-check: $(ENV) image
	TRIMTAB_REQUIRE_SERVERS=1 TRIMTAB_TEST_IMAGE=$(IMAGE) $(BIN)/pytest tests/backends/test_containers.py

# It uses the cluster that KUBECONFIG names, which needs Argo and must be able to pull IMAGE. See docs/cluster.md.
cluster-check: $(ENV)
	TRIMTAB_REQUIRE_SERVERS=1 TRIMTAB_CLUSTER_IMAGE=$(IMAGE) TRIMTAB_CLUSTER_NAMESPACE=$(NAMESPACE) \
	    TRIMTAB_KFP_HOST=$(KFP_HOST) $(BIN)/pytest tests/live $(CHECK_FLAGS)

$(ENV): pyproject.toml images/requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c images/requirements.txt -e '.[dev]'
	touch $@

# TRL alone, to be imported beside trimtab.
.peers/%/installed: $(ENV)
	$(BIN)/pip install -q --no-deps --upgrade --target .peers/$* trl==$*
	touch $@
