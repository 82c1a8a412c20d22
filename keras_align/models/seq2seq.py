"""An encoder and a decoder as one functional model."""

import base64
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_align.arguments import require_range
from keras_align.backend import inference
from keras_align.backend.trace_mode import TraceMode, trace_mode_scope
from keras_align.callbacks import add_simplex_schedule
from keras_align.errors import UserError
from keras_align.generation import SearchOptions, bucketing
from keras_align.generation.beam_search import search
from keras_align.layers import Decoder, OutputHead, ShortlistHead
from keras_align.layers.base import register
from keras_align.layers.transformer.simplex import get_simplex_weights
from keras_align.models.mask_layers import MaskOf
from keras_align.models.shared_layers import deserialize_with_shared_layers, find_shared_layers
from keras_align.models.train_step import run_test_step, run_train_step
from keras_align.runtime.metadata import Metadata
from keras_align.runtime.seeds import create_row_seeds, require_sampling
from keras_align.runtime.source_spec import SourceSpec
from keras_align.runtime.translator import Translator
from keras_align.text import SpecialIds, Tokenizer
from keras_align.types import Arrays, Nest, Tensor

IMAGE_ENCODER_NAME = "image_encoder"
_BOUNDED_KERAS_LAYERS = (keras.layers.InputLayer, keras.layers.Dropout, keras.layers.Rescaling, keras.layers.Dense)
_SEED_KEY = "search/seed"  # no Keras input has a slash in its name
_COMPONENT_NAMES = ("encoder", "decoder", "head")


@register
class Seq2Seq(keras.Model):
    """Maps `[*encoder inputs, target]` to logits (B, T, V), and generates with beam search.

    `target` is the BOS token followed by the output so far; the labels for `fit` are that output followed by the EOS
    token. Compiled without a `loss`, the model trains on label-smoothed cross-entropy per unmasked token.

    Args:
        encoder: A functional model that returns `memory` (B, S, D) with its Keras mask, or `(memory, mask)`, or
            `(memory, mask, reports)`. In the last two forms, `memory` may be nested. `reports` is a dictionary of
            tensors that generation returns beside its results.
        decoder: A `ka.layers.Decoder`.
        head: Maps the decoder's features to logits. Defaults to an `OutputHead` tied to the decoder's embedding.
        tokenizer: Saved with the model. `translate` and the text signatures of exports need it.
        special_ids: The padding, BOS and EOS ids. Defaults to the tokenizer's, or else to 0, 1 and 2. With a
            tokenizer they must equal its ids, except that `start` supplies the BOS id of a tokenizer that has none.
        search: The default options of `generate`, `translate` and exports.
        label_smoothing: The probability mass that the built-in loss spreads over the vocabulary.
        metadata: JSON values that a client needs to prepare the inputs. Saved with the model and its exports.
        source_spec: What the encoder takes. Defaults to what its inputs' names, shapes and dtypes indicate.
        **kwargs: Arguments of `keras.Model`, such as `name`.
    """

    def __init__(
        self,
        encoder: keras.Model,
        decoder: Decoder,
        head: OutputHead | None = None,
        tokenizer: Tokenizer | None = None,
        special_ids: SpecialIds | None = None,
        search: SearchOptions | None = None,
        label_smoothing: float = 0.1,
        metadata: Mapping[str, Any] | None = None,
        source_spec: SourceSpec | None = None,
        **kwargs: Any,
    ) -> None:
        if tokenizer and special_ids:
            tokenizer = tokenizer.with_special_ids(special_ids)
        special_ids = tokenizer.special_ids if tokenizer else special_ids or SpecialIds()
        if decoder.embedding.pad_id != special_ids.pad:
            raise UserError(
                "The decoder's embedding must mask the padding id. "
                f"Received: embedding.pad_id={decoder.embedding.pad_id}, special_ids.pad={special_ids.pad}"
            )
        require_range("label_smoothing", label_smoothing, minimum=0, below=1)
        if special_ids.start == special_ids.pad:
            decoder.starts_with_padding = True
        head = head or OutputHead(decoder.embedding, dtype=decoder.dtype_policy, name="head")
        target = keras.Input((None,), dtype="int32", name="target")
        memory, mask, _ = _run_encoder(encoder, encoder.inputs)
        logits = head(decoder(target, memory, memory_mask=mask))
        super().__init__(inputs=[*encoder.inputs, target], outputs=logits, **kwargs)
        self.encoder = encoder
        self.decoder = decoder
        self.head = head
        self.tokenizer = tokenizer
        self.special_ids = special_ids
        self.search = search or SearchOptions()
        self.label_smoothing = label_smoothing
        self.metadata = Metadata.from_dict(metadata or {})
        self.source_spec = source_spec or _infer_source_spec(encoder, has_tokenizer=tokenizer is not None)
        self._get_search_function = functools.cache(self._create_search_function)
        for weight in get_simplex_weights(self):
            # A builder sets the branch weights' options by default, so a custom training loop gets only a warning.
            weight.constraint.is_strict = False

    def with_changes(self, **changes: Any) -> Self:
        """Returns an uncompiled model that shares this model's layers and weights.

        Args:
            **changes: Constructor arguments to replace. A new `encoder` resets `source_spec`, and a new `tokenizer`
                resets `special_ids`, unless those are given too.
        """
        names = [*_COMPONENT_NAMES, "tokenizer", "search", "label_smoothing", "metadata", "name"]
        if not changes.get("tokenizer"):
            names.append("special_ids")
        arguments = {name: getattr(self, name) for name in names} | changes
        if "source_spec" not in changes and not changes.keys() & {"encoder", "tokenizer"}:
            arguments["source_spec"] = self.source_spec
        model = type(self)(**arguments)
        if "source_spec" not in changes:
            # It describes the training data, which a change of encoder or tokenizer does not alter.
            model.source_spec = dataclasses.replace(model.source_spec, split_sentences=self.source_spec.split_sentences)
        return model

    @property
    def max_source_length(self) -> int | None:
        """The longest input that the encoder accepts, if one of its layers has a `max_length`."""
        limits = [getattr(layer, "max_length", None) for layer in self.encoder.layers]
        return min(filter(None, limits), default=None)

    def generate(self, source: Any, jit_compile: bool = False, seed: Any = None, **options: Any) -> Arrays:
        """Searches for the best outputs.

        Args:
            source: The encoder's input: an array, or a list or dictionary of arrays.
            jit_compile: Whether XLA compiles the search, once for each of the few shapes that the batch is padded to.
                The results are the same, but T and S keep that padding. JAX always compiles, and torch cannot.
            seed: For sampling: one integer per row, which alone determines that row's random numbers, or one integer
                from which those are derived. By default it is random.
            **options: Fields of `SearchOptions`, which override the model's.

        Returns:
            `ids` (B, N, T); `lengths`, `scores`, `log_probs` and `finished` (B, N); `alignment` (B, N, T, S); and
            the values that the encoder and decoder report. N is `n_best`. If fewer than N outputs are possible, the
            remaining rows are empty: length 0, padding ids, `finished` false, and score and log-probability −∞.
        """
        if not isinstance(source, dict):
            arrays = [source] if len(self.encoder.inputs) == 1 else source
            source = {x.name: array for x, array in zip(self.encoder.inputs, arrays, strict=True)}
        if jit_compile and not inference.has_xla():
            raise UserError(f"`jit_compile=True` needs TensorFlow or JAX. Received: backend={keras.backend.backend()}")
        inputs = {x.name: _convert_to_array(source[x.name], x.dtype) for x in self.encoder.inputs}
        is_static = jit_compile or inference.requires_static_shapes()
        search_options = self.search.with_changes(**options)
        search_function = self._get_search_function(search_options, is_static)
        if seed is not None:
            require_sampling(search_options.is_sampling, seed)
        seeds = {}
        if search_options.is_sampling:
            seeds[_SEED_KEY] = create_row_seeds(seed, row_count=len(next(iter(inputs.values()))))

        def run_search(batch: Mapping[str, np.ndarray]) -> Arrays:
            outputs = search_function(*map(ops.convert_to_tensor, batch.values()))
            return {name: ops.convert_to_numpy(value) for name, value in outputs.items()}

        if not is_static:
            return run_search(inputs | seeds)
        # Padding may change the output of an encoder with other layers, so by default it is compiled per length.
        ignores_padding = self.source_spec.has_regions or self._has_known_text_encoder()
        padded_inputs = self._pad_to_length_buckets(inputs) if jit_compile or ignores_padding else inputs
        batch_sizes = bucketing.JAX_BATCH_BUCKETS if inference.requires_static_shapes() else bucketing.BATCH_BUCKETS
        outputs = bucketing.run_in_batch_buckets(run_search, padded_inputs | seeds, batch_sizes)
        return outputs if jit_compile else self._remove_bucket_padding(outputs, inputs, padded_inputs)

    def translate(self, sentences: Iterable[str], seed: int | None = None, **options: Any) -> list[str]:
        """Translates text.

        Args:
            sentences: The source texts.
            seed: For sampling: with a text's position, it determines that text's random numbers. By default random.
            **options: The arguments of `translator`.

        Returns:
            The best translation of each text.
        """
        return self.translator(**options).translate(sentences, seed)

    def translator(self, batch_size: int = 256, split_sentences: bool | None = None, **options: Any) -> Translator:
        """Returns the streaming interface that exports have too, which also gives scores and alignments.

        Args:
            batch_size: The maximum number of sentences per search.
            split_sentences: Whether each text is split into sentences. Defaults to `source_spec.split_sentences`.
            **options: `jit_compile`, and fields of `SearchOptions`. A seed is an argument of the translator's methods.
        """
        if self.tokenizer is None:
            raise UserError("This model has no tokenizer: pass one to Seq2Seq, or call `generate` with ids.")
        search_changes = {name: value for name, value in options.items() if name != "jit_compile"}
        return Translator(
            functools.partial(self.generate, **options),
            self.tokenizer,
            batch_size,
            split_sentences=self.source_spec.split_sentences if split_sentences is None else split_sentences,
            max_source_length=self.max_source_length,
            is_sampling=self.search.with_changes(**search_changes).is_sampling,
        )

    def encode(self, inputs: list[Tensor], training: bool = False) -> tuple[Nest, Tensor, dict[str, Tensor]]:
        """Runs the encoder.

        Args:
            inputs: One tensor per encoder input, in order.
            training: Whether dropout applies.

        Returns:
            `(memory, mask, reports)`.
        """
        if not self._has_known_text_encoder():
            return _run_encoder(self.encoder, inputs, training=training)
        # These layers compute bounded values from token ids, at masked positions too, so none needs to sanitize them.
        with trace_mode_scope(TraceMode.SANITIZED):
            return _run_encoder(self.encoder, inputs, training=training)

    def features(self, inputs: Any, training: bool = False) -> Tensor:
        """Runs the encoder and the decoder with teacher forcing, but not the head.

        Args:
            inputs: `[*encoder inputs, target]`, or a dictionary of them by name.
            training: Whether dropout applies.

        Returns:
            The decoder's output (B, T, D).
        """
        if isinstance(inputs, dict):
            inputs = [inputs[x.name] for x in self.inputs]
        *source, target = inputs
        memory, mask, _ = self.encode(source, training)
        return self.decoder(target, memory, memory_mask=mask, training=training)

    def search_graph(self, inputs: list[Tensor], options: SearchOptions, static: bool = False) -> dict[str, Tensor]:
        """Runs the encoder and the whole search on backend tensors. Exports trace this method.

        Args:
            inputs: One tensor per encoder input, in order. For sampling, each row's int32 seed (B,) follows.
            options: The search options.
            static: Whether every shape is fixed by the inputs' shapes, as XLA requires.

        Returns:
            The outputs that `generate` documents, as tensors.
        """
        seeds = inputs[-1] if options.is_sampling else None
        memory, mask, reports = self.encode(inputs[: len(self.encoder.inputs)])
        candidates: Nest = ()
        if isinstance(self.head, ShortlistHead):
            top_count = min(options.top_k or 0, self.head.embedding.vocabulary_size)
            min_count = max(options.beam_size, top_count - len(self.head.common))
            candidates = self.head.select_candidates(inputs[0], min_count, static)
        results = search(self.decoder, self.head, memory, mask, self.special_ids, options, static, candidates, seeds)
        # Like every other output, a report has an n-best axis.
        repeated_reports = {name: ops.stack([value] * options.n_best, axis=1) for name, value in reports.items()}
        return {**results, **repeated_reports}

    def _create_search_function(self, options: SearchOptions, static: bool) -> Any:
        def run_search(*inputs: Tensor) -> dict[str, Tensor]:
            return self.search_graph(list(inputs), options, static)

        seed_inputs = [keras.KerasTensor((None,), "int32")] if options.is_sampling else []
        return inference.create_inference_function(run_search, self, [*self.encoder.inputs, *seed_inputs], static)

    def _has_known_text_encoder(self) -> bool:
        return self.source_spec.is_text and all(map(_preserves_bounded_values, self.encoder.operations))

    def _pad_to_length_buckets(self, inputs: Arrays) -> Arrays:
        """Pads only inputs in which the encoder can recognize padding: token ids, and regions with a count."""
        if not (self.source_spec.is_text or self.source_spec.has_regions):
            return inputs
        padding_value = self.special_ids.pad if self.source_spec.is_text else 0
        padded_inputs = dict(inputs)
        for x in self.encoder.inputs:
            if x.shape[1:2] == (None,):
                padded_inputs[x.name] = bucketing.pad_to_bucket(inputs[x.name], padding_value, self.max_source_length)
        return padded_inputs

    def _remove_bucket_padding(self, outputs: Arrays, inputs: Arrays, padded_inputs: Arrays) -> Arrays:
        """Gives the `outputs` of the static search the shapes of the dynamic search's."""
        lengths = {padded_inputs[name].shape[1]: array.shape[1] for name, array in inputs.items() if array.ndim > 1}
        encoder_outputs = self.encoder.output
        has_reports = isinstance(encoder_outputs, list | tuple) and len(encoder_outputs) > 2
        report_shapes = {name: x.shape for name, x in encoder_outputs[2].items()} if has_reports else {}
        return bucketing.trim_outputs(outputs, lengths, report_shapes)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """Calls `keras.Model.fit`. Adds a `SimplexSchedule` for any branch weights, unless `callbacks` has one."""
        return super().fit(x, y, batch_size, epochs, verbose, add_simplex_schedule(self, callbacks), *args, **kwargs)

    def make_train_function(self, force: bool = False) -> Any:
        super().make_train_function(force)
        self.train_function: Any = self._add_batch_padding(self.train_function)
        return self.train_function

    def make_test_function(self, force: bool = False) -> Any:
        super().make_test_function(force)
        self.test_function: Any = self._add_batch_padding(self.test_function)
        return self.test_function

    def _add_batch_padding(self, function: Any) -> Any:
        if self.loss is not None or keras.backend.backend() != "jax":  # another loss may not ignore padding
            return function
        from keras_align.models.train_step.jax_padding import add_batch_padding

        return add_batch_padding(function, self, self.source_spec.has_regions or self._has_known_text_encoder())

    def train_step(self, *args: Any) -> Any:
        return run_train_step(self, *args) if self.loss is None else super().train_step(*args)

    def test_step(self, *args: Any) -> Any:
        return run_test_step(self, *args) if self.loss is None else super().test_step(*args)

    def get_config(self) -> dict[str, Any]:
        components = {name: getattr(self, name) for name in _COMPONENT_NAMES}
        # Keras marks a layer as shared only from its second occurrence, too late for one nested in the encoder.
        keras.saving.serialize_keras_object(components)
        return {
            **keras.saving.serialize_keras_object(components),
            "shared_layers": find_shared_layers(components),
            "tokenizer": self.tokenizer and base64.b64encode(self.tokenizer.model).decode(),
            "special_ids": dataclasses.asdict(self.special_ids),
            "search": dataclasses.asdict(self.search),
            "label_smoothing": self.label_smoothing,
            "metadata": dict(self.metadata),
            "source_spec": {**dataclasses.asdict(self.source_spec), "kind": self.source_spec.kind.value},
            "name": self.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        # Format version 1 has neither `shared_layers` nor `source_spec`.
        shared_layers = config.pop("shared_layers", {})
        config |= deserialize_with_shared_layers({name: config[name] for name in _COMPONENT_NAMES}, shared_layers)
        if "source_spec" in config:
            config["source_spec"] = SourceSpec.from_dict(config["source_spec"])
        config["tokenizer"] = config["tokenizer"] and Tokenizer(base64.b64decode(config["tokenizer"]))
        special_ids = SpecialIds(**config["special_ids"])
        # Format version 1 stored a missing BOS id as -1, which indexes the embedding's last row.
        start_id = special_ids.start % config["decoder"].embedding.vocabulary_size
        config["special_ids"] = dataclasses.replace(special_ids, start=start_id)
        config["search"] = SearchOptions(**config["search"])
        return cls(**config)


def _convert_to_array(values: Any, dtype: str) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(values) if ops.is_tensor(values) else values, dtype)


def _infer_source_spec(encoder: keras.Model, has_tokenizer: bool) -> SourceSpec:
    first_input, *other_inputs = encoder.inputs
    # `keras.Input` defaults to float32, so with a tokenizer any (B, S) input is taken for token ids.
    has_token_dtype = "int" in first_input.dtype or has_tokenizer
    is_token_input = not other_inputs and len(first_input.shape) == 2 and has_token_dtype
    input_names = [x.name for x in encoder.inputs]
    return SourceSpec.infer(input_names, is_token_input, has_backbone=encoder.name == IMAGE_ENCODER_NAME)


def _preserves_bounded_values(operation: keras.Operation) -> bool:
    """Returns whether `operation` is one of this package's layers, a simple Keras layer, or computes a mask."""
    if type(operation) in _BOUNDED_KERAS_LAYERS or type(operation).__module__.startswith("keras_align."):
        return True
    is_layer = isinstance(operation, keras.Layer)
    return not is_layer and all(output.dtype == "bool" for output in keras.tree.flatten(operation.output))


def _run_encoder(encoder: keras.Model, inputs: list[Tensor], **kwargs: Any) -> tuple[Nest, Tensor, dict[str, Tensor]]:
    """Returns `(memory, mask, reports)` for each of the three forms of encoder output."""
    outputs = encoder(keras.tree.pack_sequence_as(encoder.input, inputs), **kwargs)
    if not isinstance(outputs, list | tuple):
        return outputs, MaskOf(name="memory_mask")(outputs), {}
    memory, mask, *reports = outputs
    if keras.tree.is_nested(mask) or len(mask.shape) != 2 or keras.backend.standardize_dtype(mask.dtype) != "bool":
        raise UserError(
            "An encoder's second output must be the memory's boolean (B, S) mask. To pass states on as well, "
            "return `((sequence, *states), ka.models.MaskOf()(sequence))`."
        )
    return memory, mask, dict(*reports)
