# Each command makes its own virtual environment, with the versions in constraints.txt.
PYTHON ?= python3

NEEDS_demo := -e . scikit-learn
FOR_TESTS := -e '.[parquet,plot,report,s3,slurm,tensorboard,zstd]' paddlepaddle scikit-learn \
	pytest pytest-xdist pytest-timeout hypothesis psutil 'moto[server]' playwright \
	asyncssh paramiko pillow datasets gymnasium hydra-core ipykernel tensorboard torchmetrics \
	mlflow-skinny wandb
NEEDS_test := $(FOR_TESTS) ruff mypy types-PyYAML import-linter mkdocs
OLD_TOOLS := aiobotocore==2.13.1 boto3==1.34.131 moto==5.0.11 cfn-lint==1.8.2 datasets==2.19.2 \
	huggingface-hub==0.24.7 pandas==2.1.4 pyarrow==15.0.2 scikit-learn==1.4.2 scipy==1.11.4
NEEDS_bench := -e '.[parquet,plot,report]' paddlepaddle accelerate hydra-core lightning-fabric mmengine \
	torchdata datasets peft pillow transformers webdataset zephon mlflow-skinny wandb

.PHONY: demo test oldest bench chaos scripts reference
.PRECIOUS: .venv-%/ready

demo: .venv-demo/ready
	rm -rf demo
	.venv-demo/bin/onward new demo
	cd demo && ../.venv-demo/bin/python train.py

test: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports
	.venv-test/bin/mkdocs build --strict --quiet
	.venv-test/bin/pytest -q -n 2 --dist worksteal

oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest -q -n 2 --dist worksteal

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/run.py $(ONLY)

reference: .venv-test/ready
	.venv-test/bin/python docs/make_reference.py

chaos: .venv-test/ready
	.venv-test/bin/python tests/support/chaos.py --faults 200

scripts: .venv-test/ready
	.venv-test/bin/python tests/support/generated.py --scripts 500

# Here each dependency is held at its lower bound, beside test tools of the same age.
.venv-oldest/ready: pyproject.toml constraints.txt Makefile
	$(PYTHON) -m venv .venv-oldest
	grep -v hatchling pyproject.toml | grep -oE '[A-Za-z0-9.]+>=[0-9.]+' | sed 's/>=/==/' \
		> .venv-oldest/bounds.txt
	grep -E '^(paddlepaddle|pytest)' constraints.txt >> .venv-oldest/bounds.txt
	.venv-oldest/bin/pip install --quiet -c .venv-oldest/bounds.txt torch==2.13.0 $(FOR_TESTS) \
		$(OLD_TOOLS)
	touch $@

.venv-%/ready: pyproject.toml constraints.txt Makefile
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet -c constraints.txt torch==2.13.0 $(NEEDS_$*)
	touch $@
