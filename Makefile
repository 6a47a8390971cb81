# Shortcuts around CMake. Each installs the packages that it is missing.
BUILD ?= build
CMAKE_FLAGS ?=

.PHONY: train test lint format

train:
	@sh cmake/setup.sh build data
	$(call configure)
	cmake --build $(BUILD) --target train_inception train_rnn
	$(BUILD)/bin/train_inception
	$(BUILD)/bin/train_rnn

test:
	@sh cmake/setup.sh build data test
	$(call configure)
	cmake --build $(BUILD)
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel 2 --progress

lint:
	@sh cmake/setup.sh build test lint
	$(call configure)
	sh cmake/lint.sh $(BUILD)

format:
	@sh cmake/setup.sh lint
	sh cmake/lint.sh --format

# A folder that CMake has already configured keeps its generator and build type.
configure = cmake -S . -B $(BUILD) $(if $(wildcard $(BUILD)/CMakeCache.txt),,-G Ninja -DCMAKE_BUILD_TYPE=Release) $(CMAKE_FLAGS)
