"""Self-critical sequence training (Rennie et al., 2017), as weighted examples for the ordinary training step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_align.data.examples import Batch, batch_indices_by_length, shift_labels_right
from keras_align.metrics import DocumentFrequencies, cider, tokenize_caption
from keras_align.metrics.score import SCALE
from keras_align.models import Seq2Seq
from keras_align.training.tasks.caption_examples import CaptionExamples

SELF_CRITICAL_LEARNING_RATE = 2e-4
_CAPTIONS_PER_IMAGE = 5
_EOS_WORD = "<end>"  # scored as a word; otherwise a caption could raise its reward by stopping in mid-phrase


def make_self_critical_model(model: Seq2Seq) -> Seq2Seq:
    """Returns a model with the same weights whose loss is exactly `−log P(labels)`."""
    return model.with_changes(head=model.head.get_joint_loss_head(), label_smoothing=0.0)


class SelfCriticalExamples:
    """`ka.data.Examples` with one row per image: the model's best captions, weighted by CIDEr-D minus their mean.

    Cross-entropy under those weights is `−(r − baseline)·log P(caption)`. The captions come from beam search, as in
    Cornia et al. (2020): most random samples of a label-smoothed model contain an unrelated token, which dominates
    the training signal.

    Args:
        caption_examples: The images and their reference captions.
        model: The model in training, which generates the captions.
    """

    def __init__(self, caption_examples: CaptionExamples, model: Seq2Seq) -> None:
        self.image_set = caption_examples.image_set
        self.tokenizer = caption_examples.tokenizer
        self.model = model
        self.mean_length = round(caption_examples.lengths.mean())
        self.references = [
            [f"{tokenize_caption(caption)} {_EOS_WORD}" for caption in image.captions]
            for image in self.image_set.images
        ]
        self.document_frequencies = DocumentFrequencies.from_references(self.references, tokenized=True)

    def __len__(self) -> int:
        return len(self.image_set)

    def digest(self) -> str:
        return self.image_set.compute_digest()

    def batch_rows(self, batch_tokens: int, seed: Any) -> Sequence[np.ndarray]:
        return batch_indices_by_length(np.full(len(self), _CAPTIONS_PER_IMAGE * self.mean_length), batch_tokens, seed)

    def batch(self, rows: np.ndarray) -> Batch:
        encoder_inputs = self.image_set.load_inputs(rows)
        results = self.model.generate(encoder_inputs, beam_size=_CAPTIONS_PER_IMAGE, n_best=_CAPTIONS_PER_IMAGE)
        labels = results["ids"].reshape(len(rows) * _CAPTIONS_PER_IMAGE, -1)
        rewards = self.compute_rewards(labels, np.repeat(rows, _CAPTIONS_PER_IMAGE)).reshape(-1, _CAPTIONS_PER_IMAGE)
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)).ravel()
        repeated_inputs = (np.repeat(array, _CAPTIONS_PER_IMAGE, axis=0) for array in encoder_inputs.values())
        return (*repeated_inputs, shift_labels_right(labels, self.model.special_ids)), labels, advantages

    def compute_rewards(self, caption_ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns the CIDEr-D (B,) of each caption in `caption_ids` (B, T), for the images at `rows` (B,)."""
        captions = []
        for ids in caption_ids.tolist():
            caption = tokenize_caption(self.tokenizer.decode(ids))
            captions.append(f"{caption} {_EOS_WORD}" if self.model.special_ids.end in ids else caption)
        references = [self.references[row] for row in rows]
        scores = cider(captions, references, document_frequencies=self.document_frequencies, tokenized=True)
        return np.divide(scores.sentences, SCALE)
