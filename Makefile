# Each target installs what it needs: .venv holds the plain package, and .venv-dev the package with
# torch and the test, lint and benchmark tools.
PYTHON ?= python3
export PYTHON
# The environments are installed without bytecode, and torch takes a minute to import without it.
unexport PYTHONDONTWRITEBYTECODE

DEV := .venv-dev/bin
WITH_DEV := PATH="$(CURDIR)/$(DEV):$$PATH"
BENCH_FLAGS ?=
# CI takes the newest of each, and test-full all; see tools/test-compilers.
COMPILERS ?= gcc-16 --build-only clang-23
ALL_COMPILERS := gcc-11 gcc-12 gcc-13 gcc-14 gcc-15 gcc-16 gcc-15-aarch64 clang-23-aarch64 \
  clang-14 clang-16 clang-17 clang-18 clang-19 clang-20 clang-21 clang-22 --file-by-file clang-23
# The oldest and the newest that the plug-in accepts. Only the first can speculate without Triton.
VLLM_RELEASES ?= 0.33.0 0.36.0
VLLM_TESTS ?=

.PHONY: help demo dev dev-cuda test test-mindspore test-sanitizers test-emulated test-cuda test-package test-full
.PHONY: test-compilers test-lowest test-wheel test-llama-cpp test-vllm test-vllm-short wheel
.PHONY: test-gpu lint format bench bench-write bench-attention bench-models bench-diffusion bench-graphs
.PHONY: bench-build bench-weights bench-whole-model bench-vllm bench-v4 bench-plugins bench-published
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 }' Makefile

demo: ## Build and install into .venv, then run `latentops demo`
	@tools/install plain
	@.venv/bin/latentops demo

dev: ## Build and install into .venv-dev, with the tools and the C++ tests
	@tools/install dev

dev-cuda: ## The same with the CUDA kernels, and a compiler for them
	@tools/install cuda

test: dev ## Run the C++ and Python tests
	@tools/run-cpp-tests build/dev/tests/cpp/latentops_tests
	@$(WITH_DEV) pytest -q

test-mindspore: dev ## Run the MindSpore tests, in .venv-mindspore
	@tools/install mindspore
	@.venv-mindspore/bin/pytest -q tests/mindspore

test-llama-cpp: dev ## Compare logits and tokens with llama.cpp's, which pip builds from its Python package
	@$(WITH_DEV) pip install -q --no-deps --no-compile --upgrade --target build/llama-cpp llama-cpp-python diskcache
	@$(WITH_DEV) PYTHONPATH=build/llama-cpp pytest -q tests/llama_cpp

test-vllm: dev ## Serve small models through each of VLLM_RELEASES, in .venv-vllm
	@for release in $(VLLM_RELEASES); do \
	  tools/install vllm $$release && .venv-vllm/bin/pytest -q tests/vllm $(VLLM_TESTS) || exit; \
	done

test-vllm-short: VLLM_RELEASES = 0.36.0
test-vllm-short: VLLM_TESTS = -m short
test-vllm-short: test-vllm ## The server and a few engines, with the newest release

test-sanitizers: dev-cuda ## Run the C++ tests under ASan with UBSan, and under TSan
	@$(WITH_DEV) tools/test-sanitizers

test-emulated: dev ## Run the C++ tests on old x86 and Arm CPUs, under qemu-user
	@$(WITH_DEV) tools/test-emulated

test-cuda: dev-cuda ## Run the CUDA kernels under the emulator, and check what nvcc makes of them
	@$(WITH_DEV) tools/test-cuda

test-gpu: ## On a GPU: test and time the CUDA kernels, with the Python packages at hand; STAGES chooses
	@tools/test-gpu

test-compilers: dev ## Build with conda-forge's GCC and Clang against glibc 2.28; COMPILERS chooses
	@$(WITH_DEV) tools/test-compilers $(COMPILERS)

test-lowest: ## Run the Python tests with the oldest Python and packages that we declare
	@tools/install lowest
	@PATH="$(CURDIR)/.venv-lowest/bin:$$PATH" pytest -q

wheel: ## Make a manylinux_2_28 wheel in dist/
	@tools/wheel

test-wheel: ## Run the Python tests against the stable ABI's wheel, in a recent Python
	@tools/install newest
	@PATH="$(CURDIR)/.venv-newest/bin:$$PATH" pytest -q

test-package: ## Run the demo from the wheel and from a git URL, outside the checkout
	@tools/test-package

test-full: export LATENTOPS_TEST_PERCENT = 100
test-full: COMPILERS = $(ALL_COMPILERS)
test-full: VLLM_RELEASES = 0.33.0 0.34.0 0.35.0 0.36.0
test-full: test test-mindspore test-vllm test-llama-cpp test-sanitizers test-emulated test-cuda test-compilers test-lowest test-wheel test-package ## Run every case in every configuration

lint: dev-cuda ## Run clang-format, clang-tidy, ruff and mypy
	@$(WITH_DEV) tools/build-asan
	@$(WITH_DEV) tools/lint

format: dev ## Reformat the code
	@$(WITH_DEV) tools/lint --fix

bench: bench-write bench-attention bench-weights bench-whole-model bench-vllm bench-models bench-v4 bench-diffusion bench-plugins bench-published bench-graphs ## Run all the benchmarks

bench-write: bench-build ## Time the fused write beside the memory floor and torch
	@$(WITH_DEV) python benchmarks/fused_write.py $(BENCH_FLAGS)

bench-attention: bench-build ## Time attention beside the CPU's peak and torch
	@$(WITH_DEV) python benchmarks/attention.py $(BENCH_FLAGS)

bench-weights: bench-build ## Time linear and moe beside the CPU's ceilings and torch
	@$(WITH_DEV) python benchmarks/weights.py $(BENCH_FLAGS)

bench-whole-model: bench-build ## Time a loaded model beside the bandwidth, llama.cpp and ik_llama.cpp
	@$(WITH_DEV) python benchmarks/whole_model.py $(BENCH_FLAGS)

bench-vllm: dev ## Time vllm serve beside our transformers path and stock vLLM
	@tools/install vllm $(lastword $(VLLM_RELEASES))
	@.venv-vllm/bin/python benchmarks/served_model.py $(BENCH_FLAGS)

bench-models: dev ## Time patched transformers models beside stock ones
	@$(WITH_DEV) python benchmarks/patched_models.py $(BENCH_FLAGS)

bench-v4: dev ## Time a step of DeepSeek V4's attention beside stock, and weigh the caches
	@$(WITH_DEV) python benchmarks/deepseek_v4.py $(BENCH_FLAGS)

bench-diffusion: dev ## Time sigmoid, the norms and the convolution beside torch
	@$(WITH_DEV) python benchmarks/diffusion.py $(BENCH_FLAGS)

bench-plugins: dev ## Follow the tutorial, and time its SwiGLU and softmax beside torch
	@$(WITH_DEV) python benchmarks/plugins.py $(BENCH_FLAGS)

bench-published: dev ## Time BERT, ViT, ResNet and GPT-2 through the graph optimiser
	@$(WITH_DEV) python benchmarks/published_models.py $(BENCH_FLAGS)

bench-graphs: dev ## Time Stable Diffusion's optimised models beside eager and compiled ones
	@$(WITH_DEV) python benchmarks/graphs.py $(BENCH_FLAGS)

bench-build: dev
	@$(WITH_DEV) tools/cmake-build build/bench -S benchmarks -Dlatentops_DIR="$$($(DEV)/latentops cmake-dir)"
