# make.py does the work, since Windows has no make.
PYTHON ?= $(if $(filter Windows_NT,$(OS)),python,python3)

.PHONY: demo check test lint
.NOTPARALLEL:

demo check test lint:
	$(PYTHON) make.py $@
