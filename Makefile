# Each target sets up what it needs, in .venv/ and build/.

# Naming a shell makes every version of make look for commands on the PATH set below.
SHELL := bash
PYTHON ?= python3
VENV := .venv
BUILD := build/dev
export PATH := $(abspath $(VENV))/bin:$(PATH)

DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
SPARE_MODEL := openai-community/gpt2
CXX_FILES := $(shell find include src bindings examples tests -name '*.cpp' -o -name '*.h')

# A format for each decoder, and for each type of scale.
SOME_FORMATS := affine1 int2 affine3 affine4 int5 affine6 int7 affine8 nf4 mxfp4 nvfp4 \
                mxfp6_e2m3 mxfp6_e3m2 mxfp8_e4m3 fp8_e5m2 dynamic8 q3_k q4_k
OLDEST_TRANSFORMERS := 5.17

.PHONY: demo test test-cpu test-cuda-source test-metal-source test-isas test-sanitizers test-package
.PHONY: test-macos-source test-full test-peers test-oldest bench lint format clean

demo: $(BUILD)/installed
	packmul quantize $(DEMO_MODEL) build/demo --overwrite || \
	  packmul quantize $(SPARE_MODEL) build/demo --overwrite
	packmul generate build/demo --prompt "Why is the sky blue?"

test: test-cpu
	$(MAKE) -j2 --output-sync test-cuda-source test-metal-source

test-cpu: $(BUILD)/packmul-tests $(VENV)/has-test
	ctest --test-dir $(BUILD) --parallel 2 --output-on-failure
	pytest -q --numprocesses 2

# The GPU kernels and their launch code, on the CPU emulator.
test-cuda-source test-metal-source: test-%-source: $(BUILD)/packmul-tests $(VENV)/has-test
	tests/gpu/run $* $(abspath $(BUILD))/tests/cpp/packmul_tests $(GPU_TESTS)

# Every C++ source, against Darwin's headers.
test-macos-source: $(VENV)/has-macos
	tests/cpp/install-googletest
	pytest -q --numprocesses 2 tests/macos $(MACOS_TESTS)

# The instruction sets that this machine lacks, under emulation. This needs x86 Debian or Ubuntu.
test-isas: $(BUILD)/packmul-tests
	tests/cpp/emulate $(BUILD) $(SOME_FORMATS)

test-sanitizers: $(VENV)/has-build
	tests/cpp/sanitize 20 $(SOME_FORMATS)

test-package: $(BUILD)/installed
	cmake --install $(BUILD) --component cpp --prefix $(abspath build/prefix) >/dev/null
	cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=$(abspath build/prefix) >/dev/null
	cmake --build build/example
	test "$$(build/example/wrap_mlx)" = "88 128"

test-full: test-cpu test-oldest test-peers test-package test-macos-source
	$(MAKE) -j2 --output-sync test-cuda-source test-metal-source GPU_TESTS=--every-format
	tests/cpp/emulate $(BUILD) '*'
	tests/cpp/sanitize 600 '*'
	tests/install/run
	pytest -q tests/large

# The environment has the newest Transformers. This puts the oldest in front of it.
test-oldest: $(BUILD)/installed $(VENV)/has-test
	python -m pip install --quiet --upgrade --target build/oldest 'transformers==$(OLDEST_TRANSFORMERS).*'
	PYTHONPATH=$(abspath build/oldest) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -q

# Against the live tools, with a real model.
test-peers: $(BUILD)/installed $(VENV)/has-test $(VENV)/has-peers
	pytest -q tests/peers

bench: $(BUILD)/installed $(VENV)/has-bench
	python bench/run.py $(SUITES)

lint: $(BUILD)/packmul-tests $(VENV)/has-lint
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check
	ruff check
	mypy
	lint-imports --no-cache
	tests/gpu/compilers/tidy $(BUILD)
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | \
	  xargs -n 1 -P "$$(getconf _NPROCESSORS_ONLN)" clang-tidy --quiet -p $(BUILD)

format: $(VENV)/has-lint
	clang-format -i $(CXX_FILES)
	ruff check --select I --fix --quiet
	ruff format

clean:
	rm -rf build

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: requirements/%.txt | $(VENV)/pyvenv.cfg
	python -m pip install --quiet --no-compile -r $<
	touch $@

# An editable install, whose build folder also serves the C++ tests and clang-tidy.
$(BUILD)/installed: $(VENV)/has-build pyproject.toml CMakeLists.txt bindings/CMakeLists.txt cmake/* \
                    $(filter-out examples/% tests/%,$(CXX_FILES))
	@echo "Building packmul; the first time takes a few minutes."
	python -m pip install --quiet --no-build-isolation --editable . \
	  --config-settings build-dir=$(BUILD)
	touch $@

$(BUILD)/with-tests: $(BUILD)/installed
	tests/cpp/install-googletest
	cmake -S . -B $(BUILD) -DPACKMUL_TESTS=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON >/dev/null
	touch $@

$(BUILD)/packmul-tests: $(BUILD)/with-tests $(filter tests/cpp/%,$(CXX_FILES))
	cmake --build $(BUILD)
	touch $@
