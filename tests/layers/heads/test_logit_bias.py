"""An embedding's logit bias in a shortlist."""

import numpy as np
from keras import ops

import keras_align as ka


def test_shortlist_log_probs_equal_the_full_softmax_where_the_tail_is_exact():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(6, 4)).astype("float32")
    table[3:] = table[3]  # the Gaussian of equal embeddings is exact
    bias = rng.normal(size=6).astype("float32")
    features = rng.normal(size=(1, 4)).astype("float32")
    embedding = ka.layers.TokenEmbedding(6, 4, use_logit_bias=True)
    embedding.set_weights([table, bias])
    head = ka.layers.ShortlistHead(embedding, common=[0, 1, 2], source_size=1, per_token=1)
    head.fill([[4]])
    log_probs = head.compute_candidate_log_probs(features, head.select_candidates(ops.zeros((1, 1), "int32")))
    logits = features[0] @ table.T + bias
    # The tail term covers every token outside `common`, including the candidate.
    expected = logits[[0, 1, 2, 4]] - np.log(np.exp(logits).sum() + np.exp(logits[4]))
    np.testing.assert_allclose(ops.convert_to_numpy(log_probs)[0], expected, atol=1e-5)
