"""Greedy search, beam search and sampling for every backend, using only operations that both ONNX and LiteRT have.

The dynamic search has two nested loops. The inner loop extends every active batch item until one of them finishes;
the outer loop then removes the finished items from the batch. The decoder's context is thus constant in the inner
loop. XLA allows no shape changes, so the static search is one loop in which a finished item keeps its rows.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_align.backend.indexing import create_range, find_true_indices, gather, gather_rows, pad_steps, write_step
from keras_align.backend.inference import run_dynamic_shape_loop, run_static_shape_loop
from keras_align.backend.trace_mode import TraceMode, trace_mode_scope
from keras_align.generation.beam_state import BeamState
from keras_align.generation.options import LENGTH_MARGIN, SearchOptions
from keras_align.generation.random_numbers import generate_uniforms
from keras_align.generation.sampling import count_draws
from keras_align.generation.scoring import Hypotheses, compute_scores, select_n_best
from keras_align.generation.token_selection import TokenSelector
from keras_align.layers import Decoder
from keras_align.ops.masking import LARGE_NEGATIVE, expand_mask
from keras_align.text import SpecialIds
from keras_align.types import Nest, Tensor

_Values = dict[str, Tensor]


class _BatchInputs(NamedTuple):
    """What is constant during the search, with one row per batch item."""

    max_length: Tensor  # (B, 1) as float
    context: Nest
    candidates: Nest  # of a shortlist, or empty
    uniforms: Nest  # (B, T, N), the random numbers for sampling; or empty


class _Step(NamedTuple):
    """What the decoder computed at one position, with one row per beam."""

    index: Tensor
    features: Tensor
    alignment: Tensor
    history_values: _Values  # appended to each beam's history


def search(
    decoder: Decoder,
    head: Any,
    memory: Nest,
    mask: Tensor,
    special_ids: SpecialIds,
    options: SearchOptions,
    static: bool = False,
    candidates: Nest = (),
    seeds: Tensor | None = None,
) -> dict[str, Tensor]:
    """Returns the N best outputs for each of B batch items, best first.

    Args:
        decoder: Computes the features of each step.
        head: Maps features to logits.
        memory: The encoder's output.
        mask: Boolean (B, S), true at the valid positions of `memory`.
        special_ids: The padding, BOS and EOS ids.
        options: The search options.
        static: Whether every shape is fixed by that of `mask`. T is then the length limit for a source of length S.
        candidates: From a `ShortlistHead`: the only tokens that are scored.
        seeds: For sampling, int32 (B,).

    Returns:
        `ids` (B, N, T), which end with EOS and are then padded; `lengths`, `scores`, `log_probs` and `finished`
        (B, N); `alignment` (B, N, T, S); and each value that the decoder reports, (B, N, T, ...).
    """
    static_steps = None
    if static:
        static_steps = _get_max_length(decoder, options)
        if options.max_length_ratio is not None and mask.shape[1] is not None:
            # Rounded up, since the float32 product that gives each item's limit may be rounded up too.
            scaled_length = math.ceil(mask.shape[1] * options.max_length_ratio)
            static_steps = min(static_steps, max(scaled_length, options.min_length) + LENGTH_MARGIN)
    return _BeamSearch(decoder, head, special_ids, options, static_steps).run(memory, mask, candidates, seeds)


def _get_max_length(decoder: Decoder, options: SearchOptions) -> int:
    return min(options.max_length, decoder.max_length or options.max_length)


@dataclasses.dataclass
class _BeamSearch:
    decoder: Decoder
    head: Any
    special_ids: SpecialIds
    options: SearchOptions
    static_steps: int | None  # the preallocated length of the state and history; `None` if they grow

    @property
    def beam_size(self) -> int:
        return self.options.beam_size

    def run(self, memory: Nest, mask: Tensor, candidates: Nest, seeds: Tensor | None) -> dict[str, Tensor]:
        context, decoder_state = self.decoder.start(memory, mask, self.static_steps)
        max_lengths = self._compute_max_lengths(mask)
        uniforms: Nest = ()
        if self.options.is_sampling:
            # Generated for all steps at once, so that a step needs one operator for them instead of about 60.
            step_count = self.static_steps or ops.cast(ops.max(max_lengths), "int32")
            uniforms = generate_uniforms(seeds, step_count, count_draws(self.options))
        inputs = _BatchInputs(max_lengths, context, candidates, uniforms)
        batch_indices = create_range(ops.shape(mask)[0] * self.beam_size) // self.beam_size
        state = BeamState.create(decoder_state, batch_indices, self.beam_size, self.static_steps)
        beam_mask = gather(ops.cast(mask, "float32"), batch_indices)
        step_values = {"alignment": beam_mask, **self.decoder.report(state.decoder_state)}
        decode = self._decode_static_batch if self.static_steps else self._decode_dynamic_batch
        hypotheses = decode(inputs, step_values, state)
        return select_n_best(hypotheses, self.options, self.special_ids.pad, self.static_steps)

    def _decode_static_batch(self, inputs: _BatchInputs, step_values: _Values, state: BeamState) -> Hypotheses:
        """Writes each step's values once, in place. A beam's history holds only the rows that they were written to."""
        row_count = ops.shape(step_values["alignment"])[0]
        row_indices = create_range(row_count)
        hypotheses = self._create_hypotheses(step_values["alignment"], {"row": row_indices})

        def is_any_active(index: Tensor, hypotheses: Hypotheses, *_: Nest) -> Tensor:
            return ops.max(self._count_remaining_steps(index, inputs, hypotheses)) > 0

        def extend_active_items(index: Tensor, hypotheses: Hypotheses, state: BeamState, buffers: _Values) -> Nest:
            is_item_active = self._count_remaining_steps(index, inputs, hypotheses) > 0
            is_beam_active = ops.reshape(ops.tile(is_item_active, [1, self.beam_size]), [-1])
            features, state, values = self._run_decoder(inputs, index, hypotheses, state)
            buffers = {name: write_step(buffer, values[name], index) for name, buffer in buffers.items()}
            step = _Step(index, features, values["alignment"], {"row": row_indices})
            extended, state = self._extend_hypotheses(inputs, step, hypotheses, state)
            hypotheses = keras.tree.map_structure(
                lambda new, old: ops.where(expand_mask(is_beam_active, len(old.shape)), new, old), extended, hypotheses
            )
            return index + 1, hypotheses, state, buffers

        variables = (ops.zeros((), "int32"), hypotheses, state, self._create_history(row_count, step_values))
        _, hypotheses, _, buffers = run_static_shape_loop(is_any_active, extend_active_items, variables)
        flat_indices = hypotheses.history["row"] * self.static_steps + create_range(self.static_steps)
        flat_buffers = {name: ops.reshape(buffer, (-1, *ops.shape(buffer)[2:])) for name, buffer in buffers.items()}
        history = {"ids": hypotheses.history["ids"], **gather_rows(flat_buffers, flat_indices)}
        return hypotheses._replace(history=history)

    def _decode_dynamic_batch(self, all_inputs: _BatchInputs, step_values: _Values, state: BeamState) -> Hypotheses:
        hypotheses = self._create_hypotheses(step_values["alignment"], step_values)

        def extend_items(inputs: _BatchInputs, index: Tensor, active: Hypotheses, state: BeamState) -> Nest:
            features, state, values = self._run_decoder(inputs, index, active, state)
            step = _Step(index, features, values["alignment"], values)
            active, state = self._extend_hypotheses(inputs, step, active, state)
            return index + 1, active, state

        def decode_until_item_finishes(
            start_index: Tensor,
            active_items: Tensor,
            active: Hypotheses,
            state: BeamState,
            finished_items: Tensor,
            finished: Hypotheses,
        ) -> Nest:
            inputs = gather_rows(all_inputs, active_items)
            with trace_mode_scope(TraceMode.DECODING_STEP):
                index, active, state = run_dynamic_shape_loop(
                    lambda index, active, _: ops.min(self._count_remaining_steps(index, inputs, active)) > 0,
                    functools.partial(extend_items, inputs),
                    (start_index, active, state),
                )
            is_active = ops.reshape(self._count_remaining_steps(index, inputs, active), [-1]) > 0
            finished_indices = find_true_indices(ops.logical_not(is_active))
            active_indices = find_true_indices(is_active)

            step_count = index - start_index
            padded_history = {name: pad_steps(values, step_count) for name, values in finished.history.items()}
            newly_finished = gather_rows(active, self._get_beam_indices(finished_indices))
            finished = keras.tree.map_structure(
                lambda old, new: ops.concatenate([old, new], 0),
                finished._replace(history=padded_history),
                newly_finished,
            )
            finished_items = ops.concatenate([finished_items, gather(active_items, finished_indices)], 0)

            beam_indices = self._get_beam_indices(active_indices)
            active = gather_rows(active, beam_indices)
            state = state.select_batch_rows(active_indices, beam_indices)
            return index, gather(active_items, active_indices), active, state, finished_items, finished

        all_items = create_range(ops.shape(all_inputs.max_length)[0])
        no_items = ops.zeros([0], "int32")
        *_, finished_items, finished = run_dynamic_shape_loop(
            lambda index, active_items, *_: ops.shape(active_items)[0] > 0,
            decode_until_item_finishes,
            (ops.zeros((), "int32"), all_items, hypotheses, state, no_items, gather_rows(hypotheses, no_items)),
        )
        _, original_order = ops.top_k(-ops.cast(finished_items, "float32"), ops.shape(finished_items)[0])
        return gather_rows(finished, self._get_beam_indices(original_order))

    def _compute_max_lengths(self, mask: Tensor) -> Tensor:
        """Returns each item's length limit (B, 1). It uses the unpadded length, so it is independent of the batch."""
        source_lengths = ops.sum(ops.cast(mask, "float32"), axis=1, keepdims=True)
        max_length = float(_get_max_length(self.decoder, self.options))
        if self.options.max_length_ratio is None:
            return ops.full(ops.shape(source_lengths), max_length, "float32")
        scaled_lengths = ops.floor(source_lengths * self.options.max_length_ratio)
        if self.options.min_length:
            scaled_lengths = ops.maximum(scaled_lengths, float(self.options.min_length))
        return ops.minimum(scaled_lengths + LENGTH_MARGIN, max_length)

    def _create_hypotheses(self, beam_mask: Tensor, history_values: _Values) -> Hypotheses:
        """Returns the hypotheses before the first step. `beam_mask` (R, S) gives the alignment's shape."""
        row_count = ops.shape(beam_mask)[0]
        token = ops.full([row_count], self.special_ids.start, "int32")
        # Only the first beam of each item is valid; otherwise all of its beams would choose the same tokens.
        is_duplicate = create_range(row_count) % self.beam_size > 0
        log_prob = ops.expand_dims(ops.where(is_duplicate, np.float32(LARGE_NEGATIVE), np.float32(0)), 1)
        return Hypotheses(
            token=token,
            unfinished=ops.ones([row_count, 1], "float32"),
            log_prob=log_prob,
            length=ops.zeros([row_count, 1], "float32"),
            coverage=ops.zeros_like(beam_mask) if self.options.coverage_penalty else (),
            history=self._create_history(row_count, {"ids": token, **history_values}),
        )

    def _create_history(self, row_count: Tensor, step_values: _Values) -> _Values:
        """Returns zeros (R, steps, ...) for each of `step_values` (R, ...)."""
        return {
            name: ops.zeros([row_count, self.static_steps or 0, *ops.shape(value)[1:]], value.dtype)
            for name, value in step_values.items()
        }

    def _run_decoder(
        self, inputs: _BatchInputs, index: Tensor, hypotheses: Hypotheses, state: BeamState
    ) -> tuple[Tensor, BeamState, _Values]:
        """Returns the features (R, D) of step `index`, the next state, and the alignment and reported values."""
        batch_size = ops.shape(inputs.max_length)[0]
        decoder_step = functools.partial(self.decoder.step, hypotheses.token, index, inputs.context)
        is_static = bool(self.static_steps)
        features, state, alignment = state.run_step(decoder_step, index, batch_size, self.beam_size, is_static)
        return (
            features,
            state,
            {"alignment": ops.cast(alignment, "float32"), **self.decoder.report(state.decoder_state)},
        )

    def _extend_hypotheses(
        self, inputs: _BatchInputs, step: _Step, hypotheses: Hypotheses, state: BeamState
    ) -> tuple[Hypotheses, BeamState]:
        """Selects the next tokens, and returns the new beams with their state."""

        def append_step(history: Tensor, value: Tensor) -> Tensor:
            if self.static_steps:
                return write_step(history, value, step.index)
            return ops.concatenate([history, ops.expand_dims(value, 1)], 1)

        batch_size = ops.shape(inputs.max_length)[0]
        row_count = batch_size * self.beam_size
        selector = TokenSelector(
            self.head, self.special_ids, self.options, row_count, inputs.candidates, inputs.uniforms
        )
        with trace_mode_scope(TraceMode.SANITIZED):  # `features` has a Keras mask, but holds no user padding
            token_log_probs, tokens = selector.select_tokens(step.features, hypotheses.history["ids"], step.index)
        parent_indices, token, unfinished, log_prob = self._select_beams(
            token_log_probs, tokens, hypotheses, batch_size
        )
        length = hypotheses.length + hypotheses.unfinished
        coverage = hypotheses.coverage
        if self.options.coverage_penalty:
            coverage = coverage + step.alignment * hypotheses.unfinished
        history = {name: append_step(hypotheses.history[name], value) for name, value in step.history_values.items()}
        ids = hypotheses.history["ids"]
        if self.beam_size > 1:
            length, coverage, history, ids = gather_rows((length, coverage, history, ids), parent_indices)
            state = state.reorder_beams(parent_indices)
        history["ids"] = append_step(ids, token)
        return Hypotheses(token, unfinished, log_prob, length, coverage, history), state

    def _select_beams(
        self, token_log_probs: Tensor, tokens: Tensor, hypotheses: Hypotheses, batch_size: Tensor
    ) -> tuple[Tensor, ...]:
        """Returns each new beam's parent index and token (R,), and its `unfinished` and `log_prob` (R, 1)."""
        if self.beam_size == 1:  # an item ends with its only beam, so a finished beam is never extended
            return None, ops.reshape(tokens, [-1]), self._is_not_eos(tokens), hypotheses.log_prob + token_log_probs
        k = token_log_probs.shape[1]
        # A finished beam has exactly one continuation, with log-probability 0.
        finished_log_probs = np.where(np.arange(k), LARGE_NEGATIVE, 0).astype(np.float32)
        token_log_probs = ops.where(hypotheses.unfinished < 0.5, finished_log_probs, token_log_probs)
        unfinished = self._is_not_eos(tokens) * hypotheses.unfinished
        log_probs = hypotheses.log_prob + token_log_probs
        lengths = hypotheses.length + unfinished
        scores = compute_scores(log_probs, lengths, hypotheses, self.options)

        candidate_count = self.beam_size * k
        _, best_indices = ops.top_k(ops.reshape(scores, [-1, candidate_count]), self.beam_size)
        best_indices = ops.reshape(best_indices + ops.expand_dims(create_range(batch_size) * candidate_count, 1), [-1])
        unfinished = gather(ops.reshape(unfinished, [-1, 1]), best_indices)
        log_prob = gather(ops.reshape(log_probs, [-1, 1]), best_indices)
        return best_indices // k, gather(ops.reshape(tokens, [-1]), best_indices), unfinished, log_prob

    def _is_not_eos(self, tokens: Tensor) -> Tensor:
        return ops.cast(ops.not_equal(tokens, self.special_ids.end), "float32")

    def _count_remaining_steps(self, index: Tensor, inputs: _BatchInputs, hypotheses: Hypotheses) -> Tensor:
        """Returns (B, 1), which is positive until an item reaches its limit or its `n_best` top beams have finished."""
        # The coverage penalty applies one step after a beam finishes and can demote it, so it needs all beams finished.
        required_count = self.beam_size if self.options.coverage_penalty else self.options.n_best
        unfinished = hypotheses.unfinished
        if self.beam_size > 1:
            is_required = (np.arange(self.beam_size) < required_count).astype(np.float32)[:, None]
            unfinished = ops.matmul(ops.reshape(unfinished, [-1, self.beam_size]), is_required)
        return unfinished * (inputs.max_length - ops.cast(index, "float32"))

    def _get_beam_indices(self, batch_indices: Tensor) -> Tensor:
        first_beams = ops.expand_dims(batch_indices * self.beam_size, 1)
        # With a vector of one beam, Keras would emit an integer BiasAdd, which LiteRT lacks.
        return ops.reshape(ops.add(first_beams, np.arange(self.beam_size, dtype=np.int32)[None]), [-1])
