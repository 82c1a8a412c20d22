"""`FusedHead` against the mixture of its heads' probabilities."""

import numpy as np

from keras_align import layers as L
from support.formulas import draw_normal, softmax


def test_head_mixes_probabilities_and_has_separate_and_joint_losses():
    heads = [L.OutputHead(L.TokenEmbedding(9, width)) for width in (3, 4)]
    fused_head = L.FusedHead(heads, [0.7, 0.3])
    features = draw_normal(2, 7)
    labels = np.array([5, 2])
    first_probabilities = softmax(heads[0](features[:, :3]).numpy())
    second_probabilities = softmax(heads[1](features[:, 3:]).numpy())
    mixture_log_probs = np.log(0.7 * first_probabilities + 0.3 * second_probabilities)
    np.testing.assert_allclose(fused_head(features), mixture_log_probs, atol=1e-5)

    mean_member_losses = -np.log(first_probabilities * second_probabilities)[[0, 1], labels] / 2
    np.testing.assert_allclose(fused_head.compute_token_losses(features, labels, 0.0), mean_member_losses, atol=1e-5)
    joint_losses = fused_head.get_joint_loss_head().compute_token_losses(features, labels, 0.0)
    np.testing.assert_allclose(joint_losses, -mixture_log_probs[[0, 1], labels], atol=1e-5)
