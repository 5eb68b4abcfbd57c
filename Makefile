PYTHON ?= python3
# auto suits this machine's driver and cards; or cu130, or cu126
TORCH ?= auto
BIN := .venv/bin

# Python compiles only the modules that get imported, once each. Compiling all that pip installs takes minutes.
export PIP_COMPILE := false
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run flash torch always test test-all test-quantized lint bench docs locale browser programs

run: .venv/installed  ## serve; flags go in ARGS="--gpus 0,1"
	$(BIN)/python app.py $(ARGS)

flash: .venv/installed  ## compile flash-attn, which needs nvcc
	$(BIN)/python -m scripts.install_flash_attn

test: .venv/installed-dev browser programs
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

test-all: .venv/installed-dev browser programs node_modules/installed  ## the slow tests too, and then the soak
	$(BIN)/pytest -n 2 $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks soak)

test-quantized: .venv/installed-dev  ## also the tests of gptqmodel, which is slow to install
	$(BIN)/pip install -c requirements.txt gptqmodel==7.7.0 optimum==2.3.0
	$(BIN)/pytest -n 2 tests/models/checkpoints/test_quantized.py

lint: .venv/installed-dev node_modules/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	@mkdir -p build/as-installed/shardchat && ln -sfn ../../../models build/as-installed/shardchat/models
	$(BIN)/mypy
	npx eslint .
	npx prettier --log-level warn --check "webapp/page/static/*.{js,ts}"
	npx tsc

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

docs: .venv/installed  ## write docs/flags.md from the flags, the Python API's stub, and the listed models' measurements
	$(BIN)/python -m cli.reference > docs/flags.md
	$(BIN)/python -m scripts.stub > shardchat/_types.pyi
	$(BIN)/python -m scripts.measure_listed

locale: .venv/installed  ## collect new labels, notes and errors into webapp/http/locale/zh.po
	$(BIN)/python -m scripts.translations

# The system's Chromium if there is one or apt can give it, and else Playwright's own.
browser: .venv/installed-dev
	@test -n "$$CHROMIUM" || command -v chromium || command -v chromium-browser || command -v google-chrome \
		|| { test "$$(id -u)" = 0 && apt-get update -q && apt-get install -qy chromium; } \
		|| $(BIN)/playwright install chromium

# Some tests make their files with these. Where they cannot be installed, those tests are skipped, which fails .ci/run.
programs:
	@{ command -v ffmpeg && command -v espeak-ng; } >/dev/null \
		|| { test "$$(id -u)" = 0 && apt-get update -q && apt-get install -qy --no-install-recommends ffmpeg espeak-ng; } \
		|| echo "Some tests need ffmpeg and espeak-ng. Install them to run those." >&2
	@command -v mediamtx >/dev/null || test -x $(BIN)/mediamtx \
		|| { micromamba create -qy -p .venv/mediamtx -c conda-forge mediamtx && ln -s ../mediamtx/bin/mediamtx $(BIN); } \
		|| echo "The slow tests of watch need mediamtx, which conda-forge has. Install it to run those." >&2

# The checkers of the page's scripts. They need Node.js 20.19 or later, which apt gives where there is none.
node_modules/installed: package.json
	@command -v npm >/dev/null || { test "$$(id -u)" = 0 && apt-get update -q && apt-get install -qy nodejs npm; } \
		|| { echo "make lint needs Node.js and npm. Install them, and run it again." >&2; exit 1; }
	npm install --no-package-lock --no-audit --no-fund --loglevel error
	touch $@

# These two are checked every time, so that a .venv with the wrong Python or the wrong torch is repaired.
.venv/pyvenv.cfg: always
	@sh scripts/make_venv.sh "$(PYTHON)"

torch: .venv/pyvenv.cfg
	@$(BIN)/python -m scripts.install_torch $(TORCH)

.venv/installed: requirements.txt .venv/pyvenv.cfg | torch
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/pip install -r requirements-dev.txt
	touch $@
