# Each target runs sessions of noxfile.py, which installs what they need.

export PYTHON ?= python3
# This many sessions run at a time.
JOBS ?= 2
# What goes to pytest, as in `make test-jax ARGS='-k golden'`.
ARGS ?=

NOX = .venv-nox/bin/nox
SIDE_BY_SIDE = $(MAKE) --jobs $(JOBS) --keep-going --output-sync --no-print-directory

# The slowest first.
FLAVOURS := tf_keras jax torch tensorflow
VERSIONS := on-tf-2.15 on-keras-3.12.0 on-keras-3.15.1
PYTHONS := python-3.11 python-3.12.1 python-3.13 python-3.14
# What CI leaves out for time, unless KERCHIVE_THOROUGH is set.
REPEATS := $(if $(KERCHIVE_THOROUGH),,on-spark-3.5 on-keras-3.15.1 python-3.11 python-3.13)
SESSIONS := demo docs lint faults bench test-fast $(FLAVOURS:%=test-%) $(FLAVOURS:%=cluster-%) $(VERSIONS) $(PYTHONS) \
	test-services test-lowest test-windows test-hub test-ecosystem test-readers test-notebook test-ray test-others on-spark-3.5

.DEFAULT_GOAL := demo
.PHONY: $(SESSIONS) test test-cluster test-versions test-pythons other-checks

$(SESSIONS): .venv-nox/ready
	@$(NOX) --session $@ -- $(ARGS) </dev/null

test: .venv/ready
	$(SIDE_BY_SIDE) $(FLAVOURS:%=test-%) test-fast

test-cluster: .venv/spark-ready
	$(SIDE_BY_SIDE) $(FLAVOURS:%=cluster-%)

test-versions: .venv/ready
	$(SIDE_BY_SIDE) $(VERSIONS)

test-pythons: .venv-nox/ready
	$(SIDE_BY_SIDE) $(PYTHONS)

# All that CI runs besides `test`: in one pool, the slowest first, so that no core waits.
other-checks: .venv/spark-ready
	$(SIDE_BY_SIDE) cluster-torch test-services cluster-jax cluster-tf_keras cluster-tensorflow \
		test-ecosystem test-ray test-hub test-readers $(filter-out $(REPEATS),on-spark-3.5 $(VERSIONS) $(PYTHONS)) \
		test-lowest faults test-notebook demo docs lint QUICK=1

.venv/ready: pyproject.toml | .venv-nox/ready
	@$(NOX) --session venv

.venv/spark-ready: pyproject.toml | .venv-nox/ready
	@$(NOX) --session venv-spark

# Python 3.11's own pip cannot install a dependency group.
.venv-nox/ready: pyproject.toml
	$(PYTHON) -m venv .venv-nox
	.venv-nox/bin/python -m pip install --quiet $$($(PYTHON) -c \
		'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"]["nox"])')
	touch $@
