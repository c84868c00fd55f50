PYTHON ?= python3
STAGE ?= sm100_bwd
BIN := .venv/bin

.PHONY: demo test variants prove breaks lessons mistakes browser course lint notebooks docs chapters tables report

demo: .venv/.installed  ## run one stage
	$(BIN)/python scripts/run_stage.py $(STAGE)

test: .venv/.installed  ## the tests; those that need a GPU skip without one
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

variants: .venv/.installed  ## compile and inspect every kernel; `make test` covers each pair of traits
	$(BIN)/python -m pytest -q -n 2 --dist worksteal tests/ladder/test_compiled.py \
		tests/ladder/runtime/test_arguments.py -m ""

prove: .venv/.installed  ## every static proof; `make test` runs the quick ones
	$(BIN)/flash-ladder prove

breaks: .venv/.installed  ## break the SM100 stages on purpose; each break must be caught
	$(BIN)/flash-ladder breaks

lessons: .venv/.installed  ## execute the notebooks, prove the exercises, and check the site's build
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m course tests/course

mistakes: .venv/.installed  ## check that the track's grader catches each planted mistake
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m mistakes tests/course

browser: .venv/.installed  ## try the site and JupyterLab in Chromium, which must be installed
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m browser tests/course/browser

course: lessons  ## `lessons`, and build the site into site/
	$(BIN)/mkdocs build --strict

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: .venv/.installed  ## open the course in Jupyter
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/walkthroughs/01_attention.ipynb \
		--LabApp.app_settings_dir=$(CURDIR)/walkthroughs/.jupyter

docs: .venv/.installed  ## serve the course and the manual
	$(BIN)/mkdocs serve

chapters: .venv/.installed  ## rewrite the notebooks' outputs and the chart; CHAPTERS="07 08" picks some
	cd walkthroughs && ../$(BIN)/python -m course $(CHAPTERS)

tables: .venv/.installed  ## rewrite the docs' tables from walkthroughs/results/
	$(BIN)/python scripts/stage_tables.py
	$(BIN)/python scripts/conformance_tables.py
	$(BIN)/python scripts/fp8_tables.py
	$(BIN)/python scripts/card_tables.py

report: .venv/.installed  ## test and time this card's stages, into one file to send; ARGS="--retry" passes options
	$(BIN)/flash-ladder report $(ARGS)

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: try make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0 --editable '.[dev]'
	touch $@
