# Each command makes its own virtual environment, with the versions in constraints.txt.
PYTHON ?= python3

NEEDS_demo := -e '.[torch]' scikit-learn
NEEDS_test := -e '.[torch,paddle,report,s3,slurm,tensorboard]' scikit-learn \
	ruff mypy types-PyYAML import-linter mkdocs 'mkdocstrings[python]' \
	pytest pytest-xdist pytest-timeout hypothesis psutil 'moto[server]' playwright \
	asyncssh datasets paramiko hydra-core ipykernel tensorboard torchmetrics
NEEDS_bench := -e '.[torch,paddle,report]' accelerate hydra-core lightning-fabric mmengine torchdata

.PHONY: demo test bench chaos scripts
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

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/run.py $(ONLY)

chaos: .venv-test/ready
	.venv-test/bin/python tests/support/chaos.py --faults 200

scripts: .venv-test/ready
	.venv-test/bin/python tests/support/generated.py --scripts 500

.venv-%/ready: pyproject.toml constraints.txt Makefile
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet -c constraints.txt torch==2.13.0 $(NEEDS_$*)
	touch $@
