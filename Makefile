PYTHON ?= python3
# The Keras that `make bench` times: jax, tensorflow, torch or tf_keras.
KERAS ?= jax
# Each flavour's tests run in a process of their own; this many at a time.
JOBS ?= 2

FLAVOURS := jax tensorflow tf_keras torch
INSTALL = -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-services lint bench $(FLAVOURS:%=test-%)

demo: .venv-demo/ready
	.venv-demo/bin/python examples/accumulate.py

test: .venv/ready
	$(MAKE) --jobs $(JOBS) --keep-going --output-sync --no-print-directory $(FLAVOURS:%=test-%)

$(FLAVOURS:%=test-%): test-%: .venv/ready
	.venv/bin/python -m pytest -q --keras $*

test-services: .venv/ready
	.venv/bin/python -m pytest -q --services

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/ready
	.venv/bin/python bench/resnet50.py --keras $(KERAS)

.venv-demo/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(INSTALL) --editable '.[jax,demo]'
	touch $@

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) torch==2.13.0 --editable '.[jax,tensorflow,torch,tf-keras,s3,gcs,azure,hdfs,http,demo,dev]'
	# Its requirements name releases that no longer install.
	.venv/bin/python $(INSTALL) --no-deps gradient-accumulator
	touch $@
