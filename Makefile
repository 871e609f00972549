PYTHON ?= python3
# Each flavour's tests run in a process of their own; this many at a time.
JOBS ?= 2
# `make bench QUICK=1` and `make faults QUICK=1` take a minute or two.
QUICK ?=
# The environment of `make test-fast`.
UNIT ?= .venv-unit
WINE ?= wine

# The slowest first.
FLAVOURS := tf_keras jax torch tensorflow
VERSIONS := tf-2.15 keras-3.12.0 keras-3.15.1
# The Pythons that we claim. 3.12.1 stands for those that start no thread at exit.
PYTHONS := 3.11 3.12.1 3.13 3.14
SIDE_BY_SIDE = $(MAKE) --jobs $(JOBS) --keep-going --output-sync --no-print-directory
PIP = -m pip install --quiet --no-compile --constraint constraints.txt
UV = .venv/bin/uv --quiet
INSTALL = $(UV) pip install --python .venv --constraint constraints.txt
PYTEST = -m pytest -q --disable-warnings --durations 5
# What each other release of Keras runs. `make test-versions LEG=` runs all the core and resume tests.
LEG ?= -k '(again and (lora or tied or tile or vae or accumulating_wrapper)) or golden or (ends_the_same and arrays_and)'
CORE := $(addprefix tests/integration/,formats/native state runs training)
AS_INSTALLED := tests/integration/test_pythons.py
# The unit tests need no flavour, so `make test` runs them once, in `test-fast`.
WITH_KERAS := tests/golden tests/integration

# Nothing is compiled as it is installed, and the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: other-checks demo lint bench faults test test-fast test-services test-cluster test-versions test-hub test-others
.PHONY: $(FLAVOURS:%=test-%) $(FLAVOURS:%=cluster-%) $(VERSIONS:%=on-%)
.PHONY: test-pythons $(PYTHONS:%=python-%) test-lowest test-windows on-spark-3.5 test-ecosystem test-ray

demo: .venv-demo/ready
	.venv-demo/bin/python examples/accumulate.py
	.venv-demo/bin/python examples/resume.py

# All that CI runs besides `test`: in one pool, the slowest first, so that no core waits.
other-checks: .venv/spark-ready
	$(SIDE_BY_SIDE) cluster-torch test-services cluster-jax cluster-tf_keras cluster-tensorflow \
		test-ecosystem test-ray on-spark-3.5 test-hub $(VERSIONS:%=on-%) $(PYTHONS:%=python-%) test-lowest faults demo lint QUICK=1

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

test: .venv/ready
	$(SIDE_BY_SIDE) $(FLAVOURS:%=test-%) test-fast

test-fast: $(UNIT)/ready
	$(UNIT)/bin/python $(PYTEST) tests/unit

$(FLAVOURS:%=test-%): test-%: .venv/ready
	.venv/bin/python $(PYTEST) --keras $* $(WITH_KERAS)

test-services: .venv/ready
	.venv/bin/python $(PYTEST) --services --keras jax

test-cluster: .venv/spark-ready
	$(SIDE_BY_SIDE) $(FLAVOURS:%=cluster-%)

$(FLAVOURS:%=cluster-%): cluster-%: .venv/spark-ready
	.venv/bin/python tests/support/confined.py .venv/bin/python $(PYTEST) --cluster --keras $*

test-versions: .venv/ready
	$(SIDE_BY_SIDE) $(VERSIONS:%=on-%)

on-keras-3.12.0 on-keras-3.15.1: on-keras-%: .venv/ready
	$(UV) pip install --python .venv --no-deps --target build/keras-$* keras==$*
	PYTHONPATH=$(CURDIR)/build/keras-$* .venv/bin/python $(PYTEST) --keras jax $(LEG) $(CORE)

on-tf-2.15: .venv/ready
	$(UV) venv --allow-existing --python .venv/bin/python build/tf-2.15
	$(UV) pip install --python build/tf-2.15 --editable . tensorflow==2.15.1 pytest hypothesis optree ipython
	$(UV) pip install --python build/tf-2.15 --no-deps --constraint constraints.txt gradient-accumulator
	build/tf-2.15/bin/python $(PYTEST) --keras tf_keras $(LEG) $(CORE)

# Spark 3.5 goes into a folder of its own, ahead of the one in .venv.
on-spark-3.5: .venv/spark-ready
	$(UV) pip install --python .venv --target build/spark-3.5 pyspark==3.5.7
	PYTHONPATH=$(CURDIR)/build/spark-3.5 .venv/bin/python tests/support/confined.py .venv/bin/python $(PYTEST) \
		--cluster --keras torch tests/integration/distributed/spark -k 'it_trains or from_a_url or nulls or short_epochs'

test-pythons: .venv/ready
	$(SIDE_BY_SIDE) $(PYTHONS:%=python-%)

# As a user installs it: the newest releases that this Python takes.
$(PYTHONS:%=python-%): python-%: .venv/ready
	test -x build/$@/bin/python || micromamba create --quiet --yes --prefix $(CURDIR)/build/$@ --channel conda-forge python=$*
	$(UV) venv --clear --python build/$@/bin/python build/$@-jax
	$(UV) pip install --python build/$@-jax --reinstall-package kerchive '.[jax]' pytest hypothesis
	build/$@-jax/bin/python $(PYTEST) --keras jax $(AS_INSTALLED)
	@# `make test` has run them on 3.11.
	test $* = 3.11 || $(MAKE) --no-print-directory test-fast PYTHON=build/$@/bin/python UNIT=build/$@-unit

# The oldest release of each requirement that pyproject.toml allows.
test-lowest: .venv/ready
	$(UV) venv --clear --python .venv/bin/python build/lowest
	$(UV) pip install --python build/lowest --resolution lowest-direct '.[jax,s3,http]' 'pytest>=8' 'hypothesis>=6.100' 'moto[server]>=5.1' 'aiobotocore>=2.14'
	build/lowest/bin/python $(PYTEST) --keras jax $(AS_INSTALLED) tests/unit
	build/lowest/bin/python $(PYTEST) --keras jax tests/integration/stores/test_contract.py -k moto

# Windows's own CPython, under Wine.
test-windows: .venv/ready
	test -e build/windows/python.exe || micromamba create --quiet --yes --prefix $(CURDIR)/build/windows --platform win-64 --channel conda-forge python=3.11
	$(UV) pip install --python .venv --python-platform windows --only-binary :all: --target build/windows/Lib/site-packages \
		--requirements pyproject.toml pytest keras==3.15.1 jax==0.6.2 numpy==1.26.4 scipy==1.13.1 h5py==3.14.0 ml_dtypes==0.5.4
	WINEDEBUG=-all WINEPREFIX=$(CURDIR)/build/wine WINEPATH='Z:$(CURDIR)/build/windows/Library/bin' \
		WINEDLLOVERRIDES='mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b' \
		KERAS_BACKEND=jax PYTHONPATH=src $(WINE) build/windows/python.exe $(PYTEST) --noconftest tests/windows </dev/null

# KerasHub needs an earlier Keras, so these go into a folder of their own, beside what .venv has.
HUB := keras==3.15.1 keras-hub==0.32.0 tokenizers==0.23.3 sentencepiece==0.2.3 regex==2026.12.28 \
	tensorflow-text==2.22.0 tqdm==4.70.2 optax==0.2.9 \
	tensorflow-probability==0.25.0 dm-tree==0.1.10 cloudpickle==3.1.3 decorator==5.3.2
test-hub: .venv/ready build/ecosystem/ready
	$(UV) pip install --python .venv --no-deps --target build/hub $(HUB)
	@# KerasHub feeds its tasks through Grain if that is installed, and otherwise through tf.data.
	PYTHONPATH=$(CURDIR)/build/hub:$(CURDIR)/build/ecosystem .venv/bin/python $(PYTEST) --keras jax tests/integration/others
	for keras in torch tensorflow; do PYTHONPATH=$(CURDIR)/build/hub .venv/bin/python $(PYTEST) --keras $$keras tests/integration/others || exit; done

ECOSYSTEM := tests/integration/ecosystem
WITH_ECOSYSTEM = PYTHONPATH=$(CURDIR)/build/ecosystem$${PYTHONPATH:+:$$PYTHONPATH} .venv/bin/python
test-ecosystem: build/ecosystem/ready
	for keras in torch tensorflow $(if $(KERCHIVE_THOROUGH),jax tf_keras); do $(WITH_ECOSYSTEM) $(PYTEST) --keras $$keras $(ECOSYSTEM) || exit; done

# Ray probes the network as it starts, so it runs where there is none.
test-ray: build/ecosystem/ready
	for keras in torch $(if $(KERCHIVE_THOROUGH),jax); do $(WITH_ECOSYSTEM) tests/support/confined.py .venv/bin/python $(PYTEST) --cluster --keras $$keras $(ECOSYSTEM) || exit; done

build/ecosystem/ready: $(ECOSYSTEM)/requirements.txt .venv/spark-ready
	$(UV) pip install --python .venv --no-deps --target build/ecosystem --requirements $<
	touch $@

# Downloads two pretrained models from Hugging Face.
test-others: .venv/ready
	$(UV) venv --allow-existing --python .venv/bin/python build/others
	$(UV) pip install --python build/others --editable '.[tensorflow]' keras==3.15.1 keras-hub==0.32.0 huggingface-hub safetensors
	rm -rf build/others/models
	for half in save load; do KERAS_BACKEND=tensorflow build/others/bin/python tests/integration/others/models.py build/others/models $$half || exit; done
	KERAS_BACKEND=tensorflow build/others/bin/python bench/incremental.py

faults: .venv/ready
	PYTHONPATH=tests/support .venv/bin/python -m faults $(if $(QUICK),--quick)

bench: .venv/bench-ready $(if $(QUICK),,.venv/spark-ready)
ifdef QUICK
	.venv/bin/python bench/compare.py --quick
else
	for keras in $(FLAVOURS); do .venv/bin/python bench/compare.py --keras $$keras || exit; done
	for script in growth background replay_buffer sharded s3 spark_transform; do .venv/bin/python bench/$$script.py || exit; done
endif

.venv-demo/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(PIP) --editable '.[jax,demo]'
	touch $@

$(UNIT)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(UNIT)
	$(UNIT)/bin/python $(PIP) --editable . pytest hypothesis
	touch $@

.venv/ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info[:2] == (3, 11) else "The pinned frameworks need Python 3.11: run make with PYTHON=python3.11. make test-fast and make demo take any from 3.11.")'
	$(PYTHON) -m venv .venv
	@# With pip, which can be pointed at a CPU build of PyTorch. uv is much faster for the rest.
	.venv/bin/python $(PIP) torch==2.13.0 uv
	$(INSTALL) --editable '.[jax,tensorflow,torch,tf-keras,s3,gcs,azure,hdfs,http,demo,dev]'
	@# Its requirements name releases that no longer install.
	$(INSTALL) --no-deps gradient-accumulator
	touch $@

.venv/spark-ready: .venv/ready
	$(INSTALL) pyspark pyarrow pandas
	@# The tests of clusters have no network to fetch it from.
	cd tests/support && ../../.venv/bin/python -c 'from servers import hadoop; hadoop.install_servers()'
	touch $@

.venv/bench-ready: .venv/ready
	$(INSTALL) orbax-checkpoint matplotlib
	touch $@
