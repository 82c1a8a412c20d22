"""The hypotheses of a search, their scores, and the final ranking."""

from typing import NamedTuple

from keras import ops

from keras_align.backend.indexing import create_range, gather, gather_rows
from keras_align.generation.options import SearchOptions
from keras_align.ops.masking import LARGE_NEGATIVE, expand_mask
from keras_align.types import Nest, Tensor


class Hypotheses(NamedTuple):
    """One row per beam. The beams of a batch item are consecutive."""

    token: Tensor  # (R,), the latest token; tokens after EOS are never returned
    unfinished: Tensor  # (R, 1), 1.0 or 0.0
    log_prob: Tensor  # (R, 1); about `LARGE_NEGATIVE` or less for a beam that holds no valid output
    length: Tensor  # (R, 1) as float, including EOS
    coverage: Nest  # (R, S), the sum of the alignments up to EOS; empty without a coverage penalty
    history: dict[str, Tensor]  # each (R, steps, ...)


def compute_scores(log_prob: Tensor, length: Tensor, hypotheses: Hypotheses, options: SearchOptions) -> Tensor:
    """Applies the length penalty to `log_prob` (R, ·), and adds the coverage penalty of finished `hypotheses`."""
    scores = log_prob / ((length + 5.0) / 6.0) ** options.length_penalty
    if not options.coverage_penalty:
        return scores
    coverage = hypotheses.coverage
    log_coverage = ops.log(ops.where(coverage > 0, ops.minimum(coverage, 1.0), 1.0))
    penalty = options.coverage_penalty * ops.sum(log_coverage, axis=1, keepdims=True)
    return scores + (1.0 - hypotheses.unfinished) * penalty


def select_n_best(
    hypotheses: Hypotheses, options: SearchOptions, pad_id: int, static_steps: int | None
) -> dict[str, Tensor]:
    """Returns the outputs of the search: each batch item's `n_best` hypotheses, best first."""
    scores = compute_scores(hypotheses.log_prob, hypotheses.length, hypotheses, options)
    is_valid = hypotheses.log_prob > LARGE_NEGATIVE / 2
    is_finished = ops.logical_and(hypotheses.unfinished < 0.5, is_valid)
    # Scores are never positive, so this ranks every finished hypothesis above those stopped at the length limit.
    sort_key = ops.where(is_finished, 1.0 / (1.0 - scores), scores)
    _, best_indices = ops.top_k(ops.reshape(sort_key, [-1, options.beam_size]), options.n_best)
    best_indices += ops.expand_dims(create_range(ops.shape(best_indices)[0]) * options.beam_size, 1)
    # Fewer than `n_best` outputs may be possible. The two constraints together can forbid every token.
    if options.n_best > 1 or (options.min_length > 1 and options.no_repeat_ngram_size):
        validity = ops.cast(is_valid, "float32")
        # LiteRT replaces −∞ with a finite number in a constant and in a sum, but not in a logarithm or a select.
        empty_score = ops.log(validity)
        scores = ops.where(is_valid, scores, empty_score)
        log_prob = ops.where(is_valid, hypotheses.log_prob, empty_score)
        hypotheses = hypotheses._replace(log_prob=log_prob, length=hypotheses.length * validity)
    columns = {
        "lengths": ops.cast(hypotheses.length, "int32"),
        "scores": scores,
        "log_probs": hypotheses.log_prob,
        "finished": is_finished,
    }
    outputs = gather_rows({name: ops.reshape(column, [-1]) for name, column in columns.items()}, best_indices)
    step_indices = create_range(static_steps or ops.max(outputs["lengths"]))
    for name, history in _mask_history(hypotheses, pad_id).items():
        outputs[name] = gather(gather(history, step_indices, axis=1), best_indices)
    return dict(outputs)


def _mask_history(hypotheses: Hypotheses, pad_id: int) -> dict[str, Tensor]:
    """Returns the history with padding values beyond each hypothesis's length."""
    step_mask = ops.cast(create_range(ops.shape(hypotheses.history["ids"])[1]), "float32") < hypotheses.length
    masked_history = {}
    for name, values in hypotheses.history.items():
        padding_value = ops.cast(ops.convert_to_tensor(pad_id if name == "ids" else 0), values.dtype)
        masked_history[name] = ops.where(expand_mask(step_mask, len(values.shape)), values, padding_value)
    return masked_history
