"""The conformance cases of the model builders. A new builder needs one with `exported=True`."""

import dataclasses

import keras
import numpy as np

import keras_align as ka
from support.conformance.inputs import VOCABULARY_SIZE, make_padded_ids
from support.conformance.layer_cases import create_semantic_relations

TOY_MODEL_OPTIONS = {"width": 16, "num_layers": 2, "intermediate_dim": 24, "num_heads": 2}
T5_STYLE_OPTIONS = {
    "position_encoding": "relative",
    "normalization": "rms",
    "gated_feed_forward": True,
    "use_bias": False,
    "key_dim": 5,
}
PER_REGION_INPUTS = ("boxes", "classes", "confidences", "masks", "region_features")


@dataclasses.dataclass(frozen=True)
class ModelCase:
    """One configuration of a translator.

    Attributes:
        builder: The name that `ka.models.build` takes.
        options: The builder's options. A callable value is called for each model, which then has its own sublayer.
        exported: Whether the case is also trained and exported.
        representative: Whether `make test` runs the expensive checks on it. `make test-all` runs them on every case.
    """

    builder: str
    options: dict = dataclasses.field(default_factory=dict)
    exported: bool = True
    representative: bool = False

    def __str__(self):
        scalar_options = [f"{name}={value}" for name, value in self.options.items() if isinstance(value, str | int)]
        return "-".join([self.builder, *scalar_options])

    def build_model(self, vocabulary=VOCABULARY_SIZE, **options):
        keras.utils.set_random_seed(0)
        case_options = {name: value() if callable(value) else value for name, value in self.options.items()}
        options = TOY_MODEL_OPTIONS | case_options | options
        # A builder rejects a size option that it does not use, but ignores such a field of a preset.
        size_names = [field.name for field in dataclasses.fields(ka.models.Size)]
        sizes = {name: options.pop(name) for name in size_names if name in options}
        return ka.models.build(self.builder, vocabulary, ka.models.Size(**sizes), **options)

    def make_source(self, model, lengths, padded_length, seed=0):
        """Returns the encoder's inputs by name, with one row for each of `lengths`."""
        return {"source": make_padded_ids(lengths, padded_length, seed)}

    def select_unpadded_row(self, source, row, length):
        """Returns one row of `source` as a batch of one, without its padding."""
        return {"source": source["source"][row : row + 1, :length]}


class CaptionerCase(ModelCase):
    """One configuration of a captioner. Lengths are region counts, and padded regions hold non-zero values."""

    def make_source(self, model, lengths, padded_length, seed=0):
        rng = np.random.default_rng(seed)
        batch_size = len(lengths)
        corners = rng.integers(0, 30, (batch_size, padded_length, 2))
        structured_inputs = {
            "boxes": np.concatenate([corners, corners + rng.integers(0, 40, corners.shape)], axis=-1),
            "image_size": np.full((batch_size, 2), 64),
            "classes": rng.integers(0, 5, (batch_size, padded_length)),
            "region_count": np.array(lengths),
        }

        def make_input(spec):
            values = rng.random([batch_size, *(size or padded_length for size in spec.shape[1:])])
            if spec.dtype == "uint8":
                values = values * 255
            return structured_inputs.get(spec.name, values).astype(spec.dtype)

        return {spec.name: make_input(spec) for spec in model.encoder.inputs}

    def select_unpadded_row(self, source, row, length):
        return {
            name: values[row : row + 1, :length] if name in PER_REGION_INPUTS else values[row : row + 1]
            for name, values in source.items()
        }


def collect_model_cases():
    grid = {"grid": (2, 2, 5)}
    class_names = {"class_names": ("a", "b", "c")}
    return [
        ModelCase("transformer", representative=True),
        ModelCase("transformer", {"norm_first": False}, exported=False),
        ModelCase("transformer", {"position_encoding": "rotary", "num_key_value_heads": 1, "sliding_window": 3}),
        ModelCase("transformer", T5_STYLE_OPTIONS),
        ModelCase("weighted"),
        ModelCase("weighted", {"position_encoding": "alibi", "num_key_value_heads": 1}),
        # tests/layers/transformer/test_universal_transformer.py covers generation and export with ACT.
        ModelCase("universal"),
        ModelCase("universal", {"position_encoding": "rotary", "key_dim": 6, "num_decoder_layers": 3}),
        ModelCase("rnn"),
        ModelCase("bahdanau"),
        ModelCase("luong", {"cell": "lstm"}),
        ModelCase("convs2s"),
        CaptionerCase("show-tell", {**grid, "every_step": True}),
        CaptionerCase("show-attend-tell", grid),
        CaptionerCase("patch-transformer", {"image_side": 4, "patch_size": 2}),
        CaptionerCase("up-down", {"feature_width": 5, **class_names}, representative=True),
        CaptionerCase("gcn-lstm", {**grid, **class_names, "semantic": create_semantic_relations}),
        CaptionerCase("hip", {**grid, **class_names, "graph": "spatial", "cell": "gru"}),
    ]
