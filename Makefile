# Each command makes its own virtual environment, with the versions in constraints.txt.
PYTHON ?= python3
# Paddle has no build for a later Python. The variable is for pyenv, which would hide this one.
PADDLE_PYTHON ?= PYENV_VERSION=3.13 python3.13
# Modules are compiled when they are first imported, since the tests use a small part of them.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

EXTRAS := -e '.[parquet,plot,report,s3,slurm,tensorboard,zstd]'
TEST_TOOLS := pytest pytest-xdist pytest-timeout hypothesis psutil pillow scikit-learn omegaconf tqdm
FOR_TESTS := $(EXTRAS) $(TEST_TOOLS) torch 'moto[server]' playwright asyncssh paramiko datasets \
	gymnasium hydra-core ipykernel tensorboard torchmetrics mlflow-skinny wandb
NEEDS_demo := -e . torch scikit-learn
NEEDS_test := $(FOR_TESTS) ruff mypy types-PyYAML import-linter mkdocs
NEEDS_paddle := $(EXTRAS) $(TEST_TOOLS) paddlepaddle
NEEDS_bench := -e '.[parquet,plot,report]' torch accelerate hydra-core lightning-fabric mmengine \
	torchdata datasets peft pillow transformers webdataset zephon mlflow-skinny wandb
OLD_TOOLS := aiobotocore==2.15.2 boto3==1.35.36 moto==5.0.18 datasets==3.1.0 pandas==2.2.3 \
	scikit-learn==1.5.2 scipy==1.14.1
PYTEST := -m pytest -q -n 2 --dist worksteal

.PHONY: demo test lint test-paddle oldest bench bench-paddle chaos scripts reference
.PRECIOUS: .venv-%/ready

demo: .venv-demo/ready
	rm -rf demo
	.venv-demo/bin/onward new demo
	cd demo && ../.venv-demo/bin/python train.py

test:
	$(MAKE) -j 2 lint test-paddle
	.venv-test/bin/python $(PYTEST) -m 'not paddle'

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports
	.venv-test/bin/mkdocs build --strict --quiet

test-paddle: .venv-paddle/ready
	.venv-paddle/bin/python $(PYTEST) -m paddle tests

oldest: .venv-oldest/ready
	.venv-oldest/bin/python $(PYTEST)

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/run.py $(ONLY)

bench-paddle: .venv-paddle/ready
	.venv-paddle/bin/python benchmarks/run.py on_paddle

reference: .venv-test/ready
	.venv-test/bin/python docs/make_reference.py

chaos: .venv-test/ready
	.venv-test/bin/python tests/support/chaos.py --faults 200

scripts: .venv-test/ready
	.venv-test/bin/python tests/support/generated.py --scripts 500

# Here Python and each dependency are held at their lower bounds, beside test tools of the same age.
.venv-oldest/ready: pyproject.toml constraints.txt Makefile
	$(PADDLE_PYTHON) -m venv --clear .venv-oldest
	grep -v hatchling pyproject.toml | grep -oE '[A-Za-z0-9.]+>=[0-9.]+' | sed 's/>=/==/' \
		> .venv-oldest/bounds.txt
	grep -E '^(paddlepaddle|pytest|torch=)' constraints.txt >> .venv-oldest/bounds.txt
	.venv-oldest/bin/python $(INSTALL) -c .venv-oldest/bounds.txt $(FOR_TESTS) paddlepaddle \
		$(OLD_TOOLS)
	touch $@

.venv-paddle/ready: override PYTHON = $(PADDLE_PYTHON)
.venv-%/ready: pyproject.toml constraints.txt Makefile .python-version
	$(PYTHON) -m venv --clear .venv-$*
	.venv-$*/bin/python $(INSTALL) -c constraints.txt $(NEEDS_$*)
	touch $@
