# Every target sets up .venv first. With PYTHON=python3 it installs nothing, and runs src/ with that
# interpreter: for GPU hosts without network.

ifneq ($(origin PYTHON),undefined)
  READY :=
  APART :=
else
  PYTHON := .venv/bin/python
  READY := .venv/ready
  APART := .venv/triton-3.6/ready .venv/triton-3.8/ready .venv/engines-ready
endif

export PYTHONPATH := src$(if $(PYTHONPATH),:$(PYTHONPATH))
PYTEST := OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 16 --dist loadgroup
# Where Triton 3.6 is installed apart, the compile tests run there.
SELECT := not matrix$(if $(READY), and (smoke or not compiles))
OLDEST_SELECT := compiles and not matrix
INSTALL_APART := .venv/bin/python -m pip install -c constraints.txt --upgrade --no-deps --target

.PHONY: run docs test test-all lint wheel

run: $(READY)
	$(PYTHON) -m foveal bench mla-decode $(ARGS)

docs: $(READY)
	$(PYTHON) tools/generate_docs.py

# Triton either compiles or interprets for the life of a process, so those are separate runs.
test: lint wheel $(APART)
	$(PYTEST) -m "$(SELECT)"
	TRITON_INTERPRET=1 $(PYTEST) -m interpreted
ifdef READY
	PYTHONPATH=.venv/triton-3.6 $(PYTEST) -m "$(OLDEST_SELECT)"
	PYTHONPATH=.venv/triton-3.8 $(PYTEST) -m smoke
endif

test-all:
	$(MAKE) test SELECT= OLDEST_SELECT=compiles

lint: $(READY)
ifdef READY
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
else
	@echo "PYTHON is given, so nothing is installed: skipping the linters, the other Tritons and the engines."
endif

wheel: $(READY)
ifdef READY
	.ci/wheel $(abspath $(PYTHON))
else
	@echo "PYTHON is given, so nothing is installed: skipping the wheel."
endif

.venv/ready: pyproject.toml constraints.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@

# 3.6 is the oldest that Foveal takes, and 3.8 is the one that vLLM pins.
.venv/triton-%/ready: .venv/ready
	.venv/bin/python -m pip install --upgrade --no-deps --target $(@D) "triton==$*.*"
	touch $@

# SGLang has no wheel past Python 3.13. The tests import none of its compiled parts.
.venv/engines-ready: .venv/ready tests/engines.txt
	.venv/bin/python -m pip install -c constraints.txt -r tests/engines.txt
	$(INSTALL_APART) .venv/vllm vllm
	$(INSTALL_APART) .venv/sglang torchvision
	$(INSTALL_APART) .venv/sglang --python-version 3.13 sglang
	touch $@
