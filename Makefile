# Every target sets up what it needs, and does nothing twice.
export PATH := $(CURDIR)/.venv/bin:$(PATH)
PYTHON ?= python3

VENV := .venv/.installed
NODE := node_modules/.installed
VSIX := dist/dsdebug.vsix
STAGE := dist/stage
PACKAGED := $(shell find extension pyshim scripts -type f -not -name '*.pyc')

.PHONY: test matrix lint demo dist wheel vsix extension screenshot bench system shm-op clean
.NOTPARALLEL:

# The oldest and the newest stack. Without micromamba they cannot be built, which only CI takes for a failure.
test: system shm-op lint vsix
	if command -v micromamba >/dev/null || [ "$$CI" = true ]; then python scripts/matrix.py ds0.12 newest; fi
	pytest -n 3 --dist worksteal $(ARGS)

matrix: system $(VENV)
	python scripts/matrix.py $(ARGS)

lint: $(VENV) $(NODE)
	ruff check
	ruff format --check
	mypy
	lint-imports
	npm run --silent lint

demo: shm-op
	cd examples && dsdebug --num_gpus 2 --at train.py:$$(grep -n '# @backward' train.py | cut -d: -f1) \
		--print step --print loss train.py --deepspeed zero3.json
	$(MAKE) vsix
	@printf '%s\n' '' 'Now in the editor:' \
		'  code --install-extension $(VSIX)' \
		'  code examples' \
		'Set a breakpoint in the loop of train.py and press F5.'

dist: wheel vsix

wheel: $(VENV)
	python -m build --wheel --outdir dist

vsix: $(VSIX)

extension: $(VENV) $(NODE)
	python scripts/bundle.py
	npm run --silent build

# vsce reads every file below it, .venv included, before it ignores any. So it runs in a copy.
$(VSIX): $(VENV) $(NODE) $(PACKAGED) package.json LICENSE .vscodeignore
	$(MAKE) extension
	rm -rf $(STAGE) && mkdir -p $(STAGE)
	cp -r package.json LICENSE .vscodeignore bundled extension out $(STAGE)
	cd $(STAGE) && $(CURDIR)/node_modules/.bin/vsce package --no-dependencies --allow-missing-repository \
		--readme-path extension/README.md --out package.vsix
	mv $(STAGE)/package.vsix $@ && rm -rf $(STAGE)

# The README's picture, taken by the first VS Code journey.
screenshot: system shm-op vsix
	CHROMIUM=$$(command -v chromium) npx playwright test --config tests/vscode example
	cp test-results/vscode/debugging.png docs/images/debugging.png

bench: shm-op
	python benchmarks/run.py $(ARGS)

system:
	scripts/install-tools.sh

# DeepSpeed compiles this op on its first CPU run. A test that ended that build would leave a lock for all others.
shm-op: $(VENV)
	python -c 'from deepspeed.comm.torch import build_shm_op; build_shm_op()'

# Left to itself, pip would choose the newest torch, which is not the one that the tests are written for.
$(VENV): pyproject.toml tests/support/quiet_exit.py
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet torch==2.13.0
	.venv/bin/pip install --quiet --editable '.[examples,dev]'
	.venv/bin/python tests/support/quiet_exit.py
	touch $@

$(NODE): package-lock.json
	@node -e 'process.exit(parseInt(process.versions.node) < 20 ? 1 : 0)' || \
		{ echo 'The extension needs Node.js 20 or later on PATH.' >&2; exit 1; }
	npm ci --ignore-scripts
	touch $@

clean:
	rm -rf bundled dist out test-results
