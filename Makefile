PYTHON ?= python3
# Each flavour's tests run in a process of their own; this many at a time.
JOBS ?= 2

# The slowest first.
FLAVOURS := tf_keras tensorflow jax torch
INSTALL = -m pip install --quiet --constraint constraints.txt
SIDE_BY_SIDE = $(MAKE) --jobs $(JOBS) --keep-going --output-sync --no-print-directory
PYTEST = .venv/bin/python -m pytest -q --durations 8

.PHONY: demo lint bench test test-services test-cluster
.PHONY: $(FLAVOURS:%=test-%) $(FLAVOURS:%=cluster-%)

demo: .venv-demo/ready
	.venv-demo/bin/python examples/accumulate.py
	.venv-demo/bin/python examples/resume.py

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test: .venv/ready
	$(SIDE_BY_SIDE) $(FLAVOURS:%=test-%)

$(FLAVOURS:%=test-%): test-%: .venv/ready
	$(PYTEST) --keras $*

test-services: .venv/ready
	$(PYTEST) --services

test-cluster: .venv/spark-ready
	$(SIDE_BY_SIDE) $(FLAVOURS:%=cluster-%)

$(FLAVOURS:%=cluster-%): cluster-%: .venv/spark-ready
	.venv/bin/python tests/confined.py $(PYTEST) --cluster --keras $*

bench: .venv/spark-ready
	.venv/bin/python bench/resnet50.py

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

.venv/spark-ready: .venv/ready
	.venv/bin/python $(INSTALL) pyspark pyarrow pandas
	# The tests of clusters have no network to fetch it from.
	cd tests && ../.venv/bin/python -c 'from servers import hadoop; hadoop.install_servers()'
	touch $@
