"""Which layers LiteRT's GPU delegate runs: the list in docs/support.md. `make test-gpu-delegate` runs this.

The delegate itself is asked, because `tf.lite.experimental.Analyzer` in TensorFlow 2.22's wheel was built without its
GPU check and calls every file compatible.
"""

import os

import numpy as np
import pytest

import keras_align as ka
from keras_align.exporting.functions import ForwardFunction
from support.conformance import LayerCase, collect_layer_cases
from support.external_runtimes import run_in_runtime

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("TEST_GPU_DELEGATE"), reason="needs a Vulkan driver"),
]

# The delegate takes the body of a loop, and then often returns wrong results or aborts. It also fails on some `top_k`.
UNSUPPORTED_CASES = {
    *("monotonic", "soft-dtw", "tree-lstm", "hierarchy", "semantic-relations"),
    *("recurrent-encoder", "recurrent-encoder-dropout", "attention-rnn", "attention-rnn-rollout"),
    *("recurrent-decoder", "bahdanau-decoder", "attention-decoder", "fused-decoder"),
    *("show-tell-decoder", "show-attend-tell-decoder", "up-down-decoder"),
}
PARTLY_DELEGATED_CASES = {"pooling", "pooling-multi-head", "gcn-edge-list"}
ACT_CASE = LayerCase("universal", lambda: ka.layers.UniversalTransformerBlock(2, 12, max_steps=3, halting_bias=0.0))
CASES = [case for case in (*collect_layer_cases(), ACT_CASE) if case.name not in UNSUPPORTED_CASES]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gpu_delegate_takes_the_layer_and_matches_keras(case, tmp_path):
    function = ForwardFunction(case.build_model(case.layer))
    inputs = dict(zip(function.input_specs, case.make_model_inputs(), strict=True))
    static_shape = {name: array.shape for name, array in inputs.items()}
    paths = ka.export(function.model, tmp_path, ["litert"], sample=inputs, static_shape=static_shape, verbose=False)
    outputs, report = run_in_runtime("gpu-delegate", paths["litert"], inputs)
    for name, expected in function.compute_reference(inputs).outputs.items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-4, rtol=0, err_msg=name)
    assert report["gpu_operator_count"] > 0
    is_fully_delegated = report["gpu_operator_count"] == report["operator_count"]
    assert is_fully_delegated == (case.name not in PARTLY_DELEGATED_CASES), report
