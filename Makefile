# Every target sets up what it needs in .venv.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.ready
# ARGS goes to the command that a target runs. RESULTS lists the directories to report on.
ARGS ?=
RESULTS ?= $(wildcard results/*/)
COMMITTED := $(sort $(dir $(wildcard results/*/*.tar.xz)))
DEMO := defense=none,gcd samples=50 queries=300 clean_samples=1000

.PHONY: demo test reproduce tables figures report docs bench check-gpu

# Square and the strongest adaptive attack on GCD, then the audit, which reuses their rows.
demo: $(READY)
	$(BIN)/python -m gcdbench -m $(DEMO) attack=square_linf,stairs $(ARGS)
	$(BIN)/python -m gcdbench experiment=audit $(DEMO) $(ARGS)

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/pytest -n auto $(ARGS)

# A table that fails does not stop the others.
reproduce: $(READY)
	failed=0; for table in table1 table3 table2 table4; do \
		$(BIN)/python -m gcdbench experiment=$$table $(ARGS) || failed=1; \
	done; exit $$failed

tables: $(READY)
	$(BIN)/python -m gcdbench.report --only tables $(RESULTS)
	$(BIN)/python -m gcdbench.report --overview results/README.md $(COMMITTED)

figures: $(READY)
	$(BIN)/python -m gcdbench.report --only figures $(RESULTS)

report: $(READY)
	$(BIN)/python -m gcdbench.report --only page $(RESULTS)

docs: $(READY)
	$(BIN)/python -m scripts.write_api_reference

bench: $(READY) .venv-bench/.ready
	PYTHONPATH=.venv-bench $(BIN)/python -m scripts.bench $(ARGS)

check-gpu: $(READY) .venv-bench/.ready
	PYTHONPATH=.venv-bench $(BIN)/python -m scripts.bench.gpu $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# The peers pin old libraries, so they are installed separately, without their dependencies.
.venv-bench/.ready: | $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --target .venv-bench \
		torchattacks==3.5.1 adversarial-robustness-toolbox==1.20.1 six
	touch $@
