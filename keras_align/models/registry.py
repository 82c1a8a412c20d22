"""Building translators and captioners by name."""

import dataclasses
import inspect
import numbers
import typing
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any

from keras_align import layers
from keras_align.arguments import require_choice
from keras_align.errors import UserError
from keras_align.generation import SearchOptions
from keras_align.models.captioners.grid import build_patch_transformer, build_show_attend_tell, build_show_tell
from keras_align.models.captioners.region import build_gcn_lstm, build_hip, build_up_down
from keras_align.models.components import ModelComponents
from keras_align.models.seq2seq import Seq2Seq
from keras_align.models.sizes import PRESETS, Size
from keras_align.models.translators.convs2s import build_convs2s
from keras_align.models.translators.recurrent import build_bahdanau, build_luong, build_rnn
from keras_align.models.translators.transformer import build_transformer
from keras_align.models.translators.universal import build_universal
from keras_align.models.translators.weighted import build_weighted
from keras_align.text import SpecialIds, Tokenizer

# A builder takes `(embedding, size, **options)` and returns `(encoder, decoder)` or `ModelComponents`.
Builder = Callable[..., tuple[Any, ...]]
TRANSLATORS: dict[str, Builder] = {
    "rnn": build_rnn,
    "bahdanau": build_bahdanau,
    "luong": build_luong,
    "convs2s": build_convs2s,
    "transformer": build_transformer,
    "weighted": build_weighted,
    "universal": build_universal,
}
CAPTIONERS: dict[str, Builder] = {
    "show-tell": build_show_tell,
    "show-attend-tell": build_show_attend_tell,
    "patch-transformer": build_patch_transformer,
    "up-down": build_up_down,
    "gcn-lstm": build_gcn_lstm,
    "hip": build_hip,
}
_CAPTION_SEARCH = SearchOptions(beam_size=3, length_penalty=0.5, max_length=64, max_length_ratio=None)
_CAPTION_DROPOUT = 0.3  # caption datasets are small, so captioners overfit sooner than translators
_SIZE_FIELDS = tuple(field.name for field in dataclasses.fields(Size))
_DEPTH_FIELDS = ("num_encoder_layers", "num_decoder_layers")  # these have no flag of their own in the command
_ACCEPTED_TYPES = {bool: bool, int: numbers.Integral, float: numbers.Real, str: str, NoneType: NoneType}


def build(name: str, vocabulary: Tokenizer | int, preset: str | Size = "tiny", **options: Any) -> Seq2Seq:
    """Builds a translator or a captioner, with one embedding for its source, target and output tokens.

    Args:
        name: A key of `TRANSLATORS` or `CAPTIONERS`.
        vocabulary: A tokenizer, or the vocabulary size of a model that works on token ids only.
        preset: A key of `PRESETS`, or a `Size`. An architecture uses the fields that apply to it.
        **options: Fields of `Size`, which override the preset's, and the options of the named builder.

    Returns:
        The uncompiled model.

    Raises:
        UserError: If an option is unknown, has the wrong type, or has no effect on this architecture.
    """
    builders = TRANSLATORS | CAPTIONERS
    require_choice("model", name, builders)
    _validate_options(name, builders[name], options)
    if not isinstance(preset, Size):
        require_choice("preset", preset, PRESETS)
        preset = PRESETS[preset]
        if name in CAPTIONERS:
            preset = dataclasses.replace(preset, dropout=_CAPTION_DROPOUT)
    size_options = {field: options.pop(field) for field in _SIZE_FIELDS if field in options}
    size, accessed_fields = _track_field_access(dataclasses.replace(preset, **size_options))

    tokenizer = vocabulary if isinstance(vocabulary, Tokenizer) else None
    vocabulary_size = vocabulary.vocabulary_size if isinstance(vocabulary, Tokenizer) else vocabulary
    special_ids = tokenizer.special_ids if tokenizer else SpecialIds()
    embedding = layers.TokenEmbedding(vocabulary_size, size.width, special_ids.pad, name="embedding")
    components = ModelComponents(*builders[name](embedding, size, **options))
    for field, value in size_options.items():
        if field not in accessed_fields:
            other_names = [*options, *(other for other in _DEPTH_FIELDS if other in accessed_fields & {*size_options})]
            other_options = f" with {', '.join(other_names)} set" if other_names else ""
            flag = "" if field in _DEPTH_FIELDS else f" (--{field.replace('_', '-')})"
            raise UserError(
                f"`{field}`{flag} has no effect on the {name} model{other_options}; "
                f"remove it. Received: {field}={value}"
            )
    search = _CAPTION_SEARCH if name in CAPTIONERS else None
    return Seq2Seq(**components._asdict(), tokenizer=tokenizer, search=search, name=name)


def _track_field_access(size: Size) -> tuple[Size, set[str]]:
    """Returns a copy of `size`, and a set that collects the names of the attributes read from that copy.

    Which sizes a builder uses depends on its options, so they are observed rather than declared.
    """
    accessed_fields: set[str] = set()

    class TrackedSize(Size):
        def __getattribute__(self, name: str) -> Any:
            accessed_fields.add(name)
            return super().__getattribute__(name)

    tracked_size = TrackedSize(**vars(size))
    accessed_fields.clear()
    return tracked_size, accessed_fields


def _validate_options(name: str, builder: Builder, options: Mapping[str, Any]) -> None:
    size_parameters = inspect.signature(Size).parameters.values()
    _, _, *builder_parameters = inspect.signature(builder).parameters.values()
    annotations = {
        parameter.name: parameter.annotation
        for parameter in (*size_parameters, *builder_parameters)
        if parameter.kind is not parameter.VAR_KEYWORD
    }
    for option, value in options.items():
        require_choice(f"{name} option", option, annotations)
        _require_type(option, value, annotations[option])


def _require_type(option: str, value: Any, annotation: Any) -> None:
    """Checks scalar options, which come from the command line, where the string "no" would count as true."""
    annotated_types = typing.get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if not all(annotated_type in _ACCEPTED_TYPES for annotated_type in annotated_types):
        return
    if not any(isinstance(value, _ACCEPTED_TYPES[annotated_type]) for annotated_type in annotated_types):
        expected = "true or false" if annotated_types[0] is bool else f"of type {annotated_types[0].__name__}"
        raise UserError(f"`{option}` must be {expected}. Received: {option}={value!r}")
