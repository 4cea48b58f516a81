# Every target does its own set-up, in .venv.
PYTHON ?= python$(shell cat .python-version)
IMAGE_PYTHON ?= python3.13
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Two tests need the hosted notebooks' Python, and are skipped without it.
IMAGE := $(shell $(IMAGE_PYTHON) -V >/dev/null 2>&1 && echo $(VENV)/notebook-image.installed)
TOP_PACKAGES := features models pipeline submissions

.PHONY: demo test lint reference typing

demo: typing $(VENV)/base.installed
	$(BIN)/vent demo
	@echo "First, put vent on your path: . $(BIN)/activate"

# The workers occupy the cores, so a library's own thread pool would only add overhead.
test: export OPENBLAS_NUM_THREADS = 1
test: export POLARS_MAX_THREADS = 1
test: typing $(VENV)/all.installed $(IMAGE)
	$(BIN)/python -m compileall -q vent $(TOP_PACKAGES)
	NOTEBOOK_IMAGE=$(abspath $(IMAGE:.installed=/bin/python)) \
		$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: typing $(VENV)/all.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd .typing && $(abspath $(BIN))/mypy --config-file ../pyproject.toml -p vent -p benchmarks

# Editors and mypy do not read package_dir, so links show them the package as it is installed.
typing:
	@rm -rf .typing/vent && mkdir -p .typing/vent
	@ln -s $(addprefix ../../,$(filter-out %/__pycache__,$(wildcard vent/*)) $(TOP_PACKAGES)) .typing/vent
	@ln -sfn ../benchmarks .typing/benchmarks

reference: $(VENV)/base.installed
	$(BIN)/python docs/reference.py > docs/commands.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base.installed: setup.py constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/all.installed: setup.py constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,jax,kaggle,onnx,ray,tune]"
	touch $@ $(VENV)/base.installed

# Kaggle's image, for tests/models/test_notebook_image.py. Like the real one, it lacks vent and
# msgspec, which a bundle brings. The couplets' libraries stay off its path.
$(VENV)/notebook-image.installed: Makefile | $(BIN)/python
	$(IMAGE_PYTHON) -m venv --clear $(VENV)/notebook-image
	$(VENV)/notebook-image/bin/python -m pip install --quiet \
		click==8.5.0 cloudpickle==3.1.2 filelock==4.2.4 joblib==1.6.0 keras==3.13.2 \
		lightgbm==4.6.0 numba==0.61.2 numpy==2.1.3 pandas==2.2.3 platformdirs==4.13.6 \
		plotly==5.24.1 polars==1.35.2 psutil==5.9.5 rich==13.9.4 scikit-learn==1.6.1 \
		scipy==1.16.3 tensorflow==2.21.0 tqdm==4.67.3 xxhash==4.0.2
	$(VENV)/notebook-image/bin/python -m pip install --quiet --constraint constraints.txt \
		--no-deps --target $(VENV)/notebook-image/couplets opencc pypinyin tshet-uinh
	touch $@
