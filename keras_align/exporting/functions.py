"""The functions that are exported. Each maps named tensors to named tensors."""

import copy
import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from keras_align.backend.trace_mode import TraceMode, trace_mode_scope
from keras_align.exporting.graph_analysis import GraphAnalysis, InputUsage
from keras_align.exporting.model_inputs import get_declared_inputs
from keras_align.exporting.recurrent.overrides import recurrent_conversion_scope
from keras_align.exporting.tensor_names import get_argument_names, get_input_names, make_unique, name_outputs
from keras_align.generation import SearchOptions
from keras_align.models import Seq2Seq
from keras_align.runtime.manifest import Manifest, TensorInfo
from keras_align.runtime.seeds import SEED_INPUT
from keras_align.runtime.source_spec import SourceSpec
from keras_align.text import Tokenizer
from keras_align.types import Arrays, Nest, Tensor

_SEARCH_OUTPUT_NAMES = ("ids", "lengths", "scores", "log_probs", "finished", "alignment")
_ROUNDING_NOISE = 3e-7  # the relative standard deviation

Tensors = dict[str, Tensor]


class ReferenceBatch(NamedTuple):
    """A batch of inputs with the outputs that Keras computes for it.

    Attributes:
        inputs: The inputs by name.
        outputs: The outputs by name.
        masks: The Keras mask of each output that has one.
    """

    inputs: Arrays
    outputs: Arrays
    masks: Arrays


class ForwardFunction:
    """A model's forward pass.

    Args:
        model: The model.
        inputs: The symbolic inputs, in the structure that the model takes. By default, those that it declares.

    Attributes:
        model: The model, whose weights the converters read.
        input_specs: The dtype and shape of each input, by its exported name. The `name` of a spec is a valid
            argument name for `tf.function`, which may differ from the exported name.
        tokenizer: The model's tokenizer. `None` for a forward pass.
        source_spec: What the model's encoder takes as input. `None` for a forward pass.
        is_sampling: Whether this is a search whose last input is each row's seed.
        static_specs: The inputs' specifications for a static-shape export, or `None`.
    """

    static_specs: dict[str, tf.TensorSpec] | None = None
    tokenizer: Tokenizer | None = None
    source_spec: SourceSpec | None = None
    is_sampling = False

    def __init__(self, model: keras.Model, inputs: Nest = None) -> None:
        self.model = model
        self._read_mask = _MaskReader(autocast=False, name="mask_reader")
        self._input_structure = get_declared_inputs(model) if inputs is None else inputs
        self.input_specs = self._create_input_specs(reserved_names=())

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        outputs = self.model(self.pack_inputs(inputs), training=False)
        return name_outputs(self.model, outputs, self.input_specs)

    def pack_inputs(self, inputs: Mapping[str, Tensor]) -> Nest:
        """Arranges named inputs in the structure that the model takes."""
        return keras.tree.pack_sequence_as(self._input_structure, [inputs[name] for name in self.input_specs])

    def call_with_weights(self, inputs: Mapping[str, Tensor], weights: Sequence[Tensor]) -> Tensors:
        """Calls the function for a converter: with `weights` in place of `model.weights`, and without tensor lists."""
        state_mapping = list(zip(self.model.weights, weights, strict=True))
        with (
            keras.StatelessScope(state_mapping),
            trace_mode_scope(TraceMode.CONVERSION),
            recurrent_conversion_scope(self.model),
        ):
            return self(inputs)

    def with_static_specs(self, specs: dict[str, tf.TensorSpec]) -> Self:
        """Returns the function to export for the input shapes of `specs`."""
        function = copy.copy(self)
        function.static_specs = specs
        return function.to_static()  # a forward pass may ignore masks, so its inputs cannot be padded

    def to_static(self) -> Self:
        """Returns the function that takes exactly `static_specs`, or this function if there are none."""
        if self.static_specs is None or self.is_static:
            return self
        function = copy.copy(self)
        function.input_specs = self.static_specs
        for cached_name in ("_traced", "_analysis"):
            vars(function).pop(cached_name, None)
        return function

    def compute_reference(self, inputs: Arrays, use_graph: bool = False) -> ReferenceBatch:
        """Runs the Keras model on the CPU, where an index out of range raises an error.

        Args:
            inputs: A batch of inputs by name.
            use_graph: Whether to run the traced graph, which is faster than eager execution on long sequences.

        Returns:
            The inputs with their outputs.
        """
        run = self._traced if use_graph else self._call_with_masks
        with tf.device("/CPU:0"):
            outputs, masks = run(*(tf.constant(inputs[name]) for name in self.input_specs))
        return ReferenceBatch(inputs, _to_arrays(outputs), _to_arrays(masks))

    def call_with_rounding_noise(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        """Runs the Keras model with each float weight changed by a few units in the last place (ULP)."""
        rng = np.random.default_rng(0)
        weights = self.model.get_weights()
        for index, weight in enumerate(weights):
            if weight.dtype.kind == "f":
                weights[index] = (weight * rng.normal(1, _ROUNDING_NOISE, weight.shape)).astype(weight.dtype)

        def call_with_noisy_weights(*tensors: Tensor) -> Tensors:
            # Not `call_with_weights`: a fault in the ops that layers emit for a converter would pass as noise.
            with keras.StatelessScope(list(zip(self.model.weights, weights, strict=True))):
                return self(dict(zip(self.input_specs, tensors, strict=True)))

        run = self._trace(call_with_noisy_weights)
        with tf.device("/CPU:0"):
            return _to_arrays(run(*(tf.constant(inputs[name]) for name in self.input_specs)))

    def create_manifest(self) -> Manifest:
        """Returns the fields of the manifest that do not depend on the format."""
        return Manifest(describe_specs(self.input_specs), describe_specs(self.output_specs))

    def compute_model_id(self) -> str:
        """Returns a hash of the weights, the ops and the tokenizer. Layer names and search options do not affect it."""
        digests = [hashlib.sha256(np.asarray(weight).tobytes()).digest() for weight in self.model.get_weights()]
        digests += self._analysis.list_op_digests()
        tokenizer_model = self.tokenizer.model if self.tokenizer else b""
        return hashlib.sha256(b"".join(sorted(digests)) + tokenizer_model).hexdigest()

    def is_linear_output(self, name: str) -> bool:
        """Returns whether the output `name` is computed as logits are: by a linear layer, or by a log-softmax."""
        outputs, _ = self._traced.structured_outputs
        return self._analysis.is_linear_projection(outputs[name])

    @property
    def source_specs(self) -> dict[str, tf.TensorSpec]:
        """The inputs of the model itself: `input_specs` without the seed of a sampling search."""
        return {name: spec for name, spec in self.input_specs.items() if not (self.is_sampling and name == SEED_INPUT)}

    @property
    def is_static(self) -> bool:
        """Whether the function takes exactly `static_specs`."""
        return self.input_specs is self.static_specs

    @property
    def takes_dictionary(self) -> bool:
        """Whether the model is called with a dictionary."""
        return isinstance(self._input_structure, Mapping)

    @property
    def takes_token_source(self) -> bool:
        """Whether this is a search whose only input contains token ids."""
        return self.source_spec is not None and self.source_spec.is_text

    @property
    def padding_value(self) -> int:
        """The value with which a search's inputs are padded to a static shape."""
        return int(self.model.special_ids.pad) if self.takes_token_source else 0

    @property
    def input_usages(self) -> dict[str, InputUsage]:
        """How the model uses each input."""
        return self._analysis.input_usages

    @property
    def output_specs(self) -> dict[str, tf.TensorSpec]:
        """The dtype and shape of each output, by its exported name."""
        outputs, _ = self._traced.structured_outputs
        return {name: tf.TensorSpec(x.shape, x.dtype) for name, x in outputs.items()}

    @functools.cached_property
    def _traced(self) -> Any:
        return self._trace(self._call_with_masks)

    @functools.cached_property
    def _analysis(self) -> GraphAnalysis:
        return GraphAnalysis(self._traced, list(self.input_specs))

    def _trace(self, function: Any) -> Any:
        specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in self.input_specs.values()]
        return tf.function(function, autograph=False).get_concrete_function(*specs)

    def _call_with_masks(self, *inputs: Tensor) -> tuple[Tensors, Tensors]:
        outputs = self(dict(zip(self.input_specs, inputs, strict=True)))
        masks = {name: mask for name, x in outputs.items() for mask in self._read_mask(x)}
        return outputs, masks

    def _create_input_specs(self, reserved_names: Sequence[str]) -> dict[str, tf.TensorSpec]:
        names = make_unique(get_input_names(self._input_structure), reserved_names)
        tensors = keras.tree.flatten(self._input_structure)
        argument_names = get_argument_names(names)
        return {
            name: tf.TensorSpec(x.shape, x.dtype, argument_names[name]) for name, x in zip(names, tensors, strict=True)
        }


class GenerationFunction(ForwardFunction):
    """A `Seq2Seq`'s encoder and its complete search.

    Attributes:
        options: The search options that are built into the graph.
    """

    source_spec: SourceSpec

    def __init__(self, model: Seq2Seq, options: SearchOptions, split_sentences: bool | None = None) -> None:
        super().__init__(model.encoder)
        self.model = model
        self.options = options
        self.tokenizer = model.tokenizer
        self.source_spec = model.source_spec
        if split_sentences is not None:
            self.source_spec = dataclasses.replace(model.source_spec, split_sentences=split_sentences)
        self.is_sampling = options.is_sampling
        # The names of the search's outputs and of its seed are fixed, so an input with the same name is renamed.
        seed_names = [SEED_INPUT] if self.is_sampling else []
        self.input_specs = self._create_input_specs([*_SEARCH_OUTPUT_NAMES, *seed_names])
        self.input_specs = self._add_seed_spec(self.input_specs)

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        return self.model.search_graph([inputs[name] for name in self.input_specs], self.options, self.is_static)

    def with_static_specs(self, specs: dict[str, tf.TensorSpec]) -> Self:
        # The inputs stay dynamic, so that the padded export is verified against the search without padding.
        function = copy.copy(self)
        function.static_specs = self._add_seed_spec(specs)
        return function

    def compute_reference(self, inputs: Arrays, use_graph: bool = False) -> ReferenceBatch:
        return super().compute_reference(inputs, use_graph=True)  # the search runs only as a graph

    def create_manifest(self) -> Manifest:
        return dataclasses.replace(
            super().create_manifest(),
            search=dataclasses.asdict(self.options),
            source_spec=self.source_spec,
            max_source_length=self.model.max_source_length,
            metadata=self.model.metadata,
            pad_id=self.model.special_ids.pad,
            tokenizer=self.tokenizer.file_name if self.tokenizer else None,
            tokenizer_sha256=hashlib.sha256(self.tokenizer.model).hexdigest() if self.tokenizer else None,
        )

    @property
    def source_vocabulary_size(self) -> int | None:
        """The size of the smallest table that the first input indexes, or `None` if it indexes no table."""
        return next(iter(self.input_usages.values())).vocabulary_size

    @functools.cached_property
    def _analysis(self) -> GraphAnalysis:
        # Only the encoder uses the inputs, and its graph does not depend on the search options.
        def encode(*inputs: Tensor) -> None:
            self.model.encode(list(inputs))

        specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in self.source_specs.values()]
        traced = tf.function(encode, autograph=False).get_concrete_function(*specs)
        return GraphAnalysis(traced, list(self.source_specs))

    def _add_seed_spec(self, specs: dict[str, tf.TensorSpec]) -> dict[str, tf.TensorSpec]:
        if not self.is_sampling:
            return specs
        batch_size = next(iter(specs.values())).shape[0]
        return {**specs, SEED_INPUT: tf.TensorSpec([batch_size], tf.int32, SEED_INPUT)}


class _MaskReader(keras.layers.Layer):
    """Returns a list that contains the Keras mask of its input, if the input has one."""

    def call(self, x: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        return [] if mask is None else [mask]

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None


def describe_specs(specs: Mapping[str, tf.TensorSpec]) -> dict[str, TensorInfo]:
    """Returns the manifest's form of `specs`."""
    infos = {}
    for name, spec in specs.items():
        shape = None if spec.shape.rank is None else tuple(spec.shape)
        infos[name] = TensorInfo(spec.dtype.name, shape)
    return infos


def _to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: np.asarray(tensor) for name, tensor in tensors.items()}
