PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin/python
NEWEST_KERAS := $(CURDIR)/.venv/newest-keras
RUNTIMES := .venv/runtimes
# A directory with Multi30k's raw files; examples/multi30k.py downloads them.
MULTI30K ?= data/multi30k
RUN ?= runs/multi30k
# Each test process would otherwise compile TensorFlow's sources again.
unexport PYTHONDONTWRITEBYTECODE
VISION_TESTS = $$(grep -rl --include='test_*.py' mark.vision tests)
BACKEND_TESTS := $(patsubst %,tests/conformance/test_layer_%.py,masking shapes serialization training) \
	tests/layers/attention tests/generation tests/layers/core tests/layers/test_base.py tests/ops \
	tests/models/test_fit_on_backends.py
# At least one use of each dependency. Pillow before 13 rounds differently when it resizes a tall image.
OLDEST_TESTS := tests/text tests/runtime tests/plots/test_alignment.py tests/metrics/test_translation_bleu.py \
	tests/data/regions/test_coco.py tests/cli/test_command_group.py tests/training/test_output_directory.py \
	tests/models/pretrained/test_tokenizer_in_models.py tests/exporting/test_directory.py \
	tests/exporting/test_onnx_files.py tests/exporting/test_quantized_files.py \
	tests/exporting/saved_model/test_image_decoding.py -k 'not test_resizing_matches'
PYTEST := PYTHONPATH=$(NEWEST_KERAS) $(BIN)/pytest -q -n 2 --dist loadgroup

.PHONY: demo test test-unit test-all test-compatibility test-addons test-deploy test-jax test-torch test-tslearn \
	test-training test-install test-oldest test-runtimes test-gpu-delegate lint docs bench bench-t5 bench-layers

demo: .venv/.core
	$(BIN)/keras-align demo

# KerasHub can need an older Keras. Every other test runs on the newest, even one that setup.cfg excludes.
test: .venv/.all
	$(PYTEST) -m "not slow and not vision"
	$(BIN)/pytest -q -m "vision and not slow" $(VISION_TESTS)

test-unit: .venv/.all
	$(PYTEST) -m "not slow and not integration and not vision"

# The full matrix. The tests that need Node or TensorFlow 2.20 skip unless `make test-deploy` has installed them.
test-all: .venv/.all .venv/.torch
	$(PYTEST) -m "not vision"
	$(BIN)/pytest -q -m vision $(VISION_TESTS)

# Saves models, runs and exports with the released commit, opens them with this one, and runs that commit's docs.
test-compatibility: .venv/.all
	PYTHONPATH=$(NEWEST_KERAS) $(BIN)/pytest -q tests/compatibility

# In new environments: the last commit as a wheel and as a git URL, and each export with only the packages it lists.
test-install: .venv/.all
	TEST_INSTALL=1 $(BIN)/pytest -q tests/installation

# The oldest versions that setup.cfg admits. Every other target uses the newest.
test-oldest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest/bin/python --resolution lowest-direct --editable .
	$(BIN)/uv pip install --quiet --python .venv-oldest/bin/python hypothesis pytest pytest-xdist
	.venv-oldest/bin/pytest -q -m "not slow and not vision" $(OLDEST_TESTS)

# The layer suites on another backend. `make test` compares only a few JAX outputs with TensorFlow's.
test-jax: .venv/.all
	KERAS_BACKEND=jax $(PYTEST) $(BACKEND_TESTS)

test-torch: .venv/.all .venv/.torch
	KERAS_BACKEND=torch $(PYTEST) $(BACKEND_TESTS)

# Compares with the real tensorflow-addons, which needs an old TensorFlow and Python 3.11.
test-addons: .venv/.all .venv-addons/.ready
	.venv-addons/bin/python tests/addons/record.py .venv-addons/recorded.npz 10
	ADDONS_RECORDING=.venv-addons/recorded.npz $(BIN)/pytest -q tests/addons

# Compares SoftDTW with the newest tslearn; `make test` uses a recording of it.
test-tslearn: .venv/.all
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target .venv/tslearn --upgrade tslearn
	PYTHONPATH=.venv/tslearn $(BIN)/python tests/layers/attention/record_tslearn.py .venv/tslearn.npz
	TSLEARN_RECORDING=.venv/tslearn.npz $(BIN)/pytest -q tests/layers/attention/test_soft_dtw.py -k tslearn

# Compares imported checkpoints with transformers: tiny seeded ones, a briefly trained Marian, and two downloaded T5s.
.PHONY: test-pretrained
test-pretrained: .venv/.all .venv-peers/.ready
	PYTHONPATH=tests $(PEERS) tests/models/pretrained/record_models.py .venv-peers/models.npz
	PRETRAINED_RECORDING=.venv-peers/models.npz $(BIN)/pytest -q tests/models/pretrained/test_importing.py
	$(PEERS) benchmarks/small_marian.py $(MULTI30K) .venv-peers/marian
	$(PEERS) benchmarks/pretrained_parity.py .venv-peers/marian $(MULTI30K)
	$(PEERS) benchmarks/pretrained_parity.py google-t5/t5-small $(MULTI30K) --source-prefix "translate English to German: "
	$(PEERS) benchmarks/pretrained_parity.py google/flan-t5-small $(MULTI30K) --source-prefix "translate English to German: "
	$(PEERS) benchmarks/pretrained_summary.py google-t5/t5-small

# Every architecture under XLA and in small LiteRT files, the Node client, and SavedModels in TensorFlow 2.20.
test-deploy: .venv/.all .venv-serving/.ready exports/onnx/node_modules
	SERVING_PYTHON=.venv-serving/bin/python $(BIN)/pytest -q -m slow tests/exporting/saved_model

# The support matrix: old and new ONNX Runtime, OpenVINO and LiteRT's CompiledModel.
test-runtimes: .venv/.all $(RUNTIMES)/.ready
	RUNTIMES_DIRECTORY=$(RUNTIMES) PYTHONPATH=$(NEWEST_KERAS) $(BIN)/pytest -q -s tests/runtimes/test_support_matrix.py

# Every layer in LiteRT's GPU delegate. It needs a Vulkan driver; Mesa's lavapipe runs it without a GPU.
test-gpu-delegate: .venv/.all
	TEST_GPU_DELEGATE=1 $(PYTEST) tests/runtimes/test_gpu_delegate.py

# Twenty kills, and every model under XLA and in mixed precision, and every translator on two workers.
test-training: .venv/.all
	$(BIN)/pytest -q -s -m slow tests/training

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The manual and the generated references, in build/site. A broken link or docstring fails the build.
docs: .venv/.all
	$(BIN)/mkdocs build

# Beside CTranslate2, KerasHub and PyTorch. RUN is the Transformer that examples/multi30k.py trains.
bench: .venv-peers/.ready
	$(PEERS) benchmarks/decoding.py $(RUN) $(MULTI30K)
	$(PEERS) benchmarks/litert_speed.py $(RUN) $(MULTI30K)
	$(PEERS) benchmarks/training.py $(RUN) $(MULTI30K)

bench-t5: .venv-peers/.ready
	test -d runs/t5 || .venv-peers/bin/keras-align import google-t5/t5-small --out runs/t5 \
		--source-prefix "translate English to German: " --source $(MULTI30K)/train.en.gz --target $(MULTI30K)/train.de.gz
	$(PEERS) benchmarks/decoding.py runs/t5 $(MULTI30K) --checkpoint google-t5/t5-small --single-count 80
	$(PEERS) benchmarks/pretrained_training.py google-t5/t5-small $(MULTI30K)

# Every layer in Keras; the attention variants, the recurrent layers and the search options in each export.
bench-layers: .venv/.all
	$(BIN)/python benchmarks/layers.py
	$(BIN)/python benchmarks/layer_exports.py
	$(BIN)/python benchmarks/recurrent_export.py
	$(BIN)/python benchmarks/search_options.py

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.core: setup.cfg | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable .
	touch $@

.venv/.all: setup.cfg | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev,docs,meteor,spice,vision]'
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(NEWEST_KERAS) --no-deps --upgrade keras
	$(BIN)/python -m keras_align.metrics.scene_graphs.install || echo "No spaCy model: SPICE's parser tests will skip."
	touch $@

.venv/.torch: benchmarks/requirements.txt | $(BIN)/uv
	$(BIN)/python -m pip install --quiet $$(grep '^torch' $<)
	touch $@

.venv-addons/.ready: tests/addons/requirements.txt | $(BIN)/uv
	test -d .venv-addons || python3.11 -m venv .venv-addons
	$(BIN)/uv pip install --quiet --python .venv-addons/bin/python -r $<
	touch $@

.venv-peers/.ready: benchmarks/requirements.txt setup.cfg | $(BIN)/uv
	test -d .venv-peers || $(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet $$(grep '^torch' $<)
	$(BIN)/uv pip install --quiet --python .venv-peers/bin/python -r $< --editable .
	touch $@

.venv-serving/.ready: tests/exporting/saved_model/requirements.txt | $(BIN)/uv
	test -d .venv-serving || $(PYTHON) -m venv .venv-serving
	$(BIN)/uv pip install --quiet --python .venv-serving/bin/python -r $<
	touch $@

# Each runtime in its own directory. Without its dependencies, OpenVINO also lacks its telemetry package.
$(RUNTIMES)/.ready: INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --upgrade --target
$(RUNTIMES)/.ready: setup.cfg | $(BIN)/uv
	$(INSTALL) $(RUNTIMES)/onnxruntime-1.20 'onnxruntime==1.20.*'
	$(INSTALL) $(RUNTIMES)/onnxruntime-1.24 'onnxruntime==1.24.*'
	$(INSTALL) $(RUNTIMES)/onnxruntime-newest onnxruntime
	$(INSTALL) $(RUNTIMES)/openvino-newest openvino
	touch $@

exports/onnx/node_modules: exports/onnx/package.json
	cd exports/onnx && npm install --ignore-scripts --no-package-lock --no-audit --no-fund
	touch $@
