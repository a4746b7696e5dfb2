PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
TEST_WORKERS ?= 2
XDIST_FLAGS := --numprocesses $(TEST_WORKERS) --dist loadfile
PACKAGE := dist/cluster

.PHONY: demo test quick lint cluster

demo: $(INSTALLED)
	$(BIN)/manyheads demo

test: $(INSTALLED) .venv/minio
	$(BIN)/pytest -q $(XDIST_FLAGS)

quick: $(INSTALLED)
	$(BIN)/pytest -q $(XDIST_FLAGS) -m "not slow"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# What cluster.yaml ships to the nodes: the wheel, with every dependency pinned to the version in .venv.
cluster: $(INSTALLED)
	rm -rf $(PACKAGE)
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir $(PACKAGE) .
	$(BIN)/pip list --format freeze --exclude manyheads | sed 's/+.*//' > $(PACKAGE)/constraints.txt
	cd $(PACKAGE) && printf -- '--constraint constraints.txt\n./%s[timm,text]\n' *.whl > requirements.txt

$(INSTALLED): pyproject.toml .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# An S3 server for the tests, which skip those that need it if there is none.
.venv/minio: | $(INSTALLED)
	if command -v micromamba; then micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge minio-server; fi
