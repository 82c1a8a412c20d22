"""The keyword options that attention, the Transformer blocks and their builders have in common.

Each option is one dataclass field. The docstrings of `MultiHeadAttention` and `TransformerEncoderBlock` describe them.
"""

import dataclasses
import inspect
import math
import numbers
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Self, TypeVar

import keras

from keras_align.arguments import require_choice, require_range
from keras_align.errors import UserError
from keras_align.layers.base import Layer
from keras_align.layers.core.normalization import DEFAULT_EPSILON, NORMALIZATION_CLASSES, LayerNorm, RMSNorm
from keras_align.layers.core.relative_position_bias import RelativePositionBias

POSITION_ENCODINGS = ("rotary", "relative", "alibi")
DEFAULT_MAX_WAVELENGTH = 10000.0


@dataclasses.dataclass(frozen=True)
class Options:
    """A group of keyword options, which are validated on creation."""

    def __post_init__(self) -> None:
        """Ends the chain of `super()` calls through which each group validates its fields."""

    @classmethod
    def get_names(cls) -> list[str]:
        """Returns the names of the options."""
        return [field.name for field in dataclasses.fields(cls)]

    def get_arguments(self, group: type["Options"] | None = None) -> dict[str, Any]:
        """Returns the options as keyword arguments: all of them, or those of the base class `group`."""
        return {name: getattr(self, name) for name in (group or self).get_names()}


@dataclasses.dataclass(frozen=True)
class DenseOptions(Options):
    """The options of a layer's projections."""

    use_bias: bool = True
    kernel_initializer: Any = None
    bias_initializer: Any = None
    kernel_regularizer: Any = None
    bias_regularizer: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.create_dense_arguments():
            if name.startswith("bias_") and not self.use_bias:
                raise UserError(f"`{name}` needs `use_bias=True`. Received: {name}={getattr(self, name)!r}")

    def create_dense_arguments(self) -> dict[str, Any]:
        """Returns the arguments of one `Dense`, without those that are `None`.

        The initializers are clones, because an instance returns the same values on every call.
        """
        arguments: dict[str, Any] = {"use_bias": self.use_bias}
        for name, identifier in self.get_arguments(DenseOptions).items():
            if name in arguments or identifier is None:
                continue
            kind = name.partition("_")[2]
            try:
                value = (keras.initializers if kind == "initializer" else keras.regularizers).get(identifier)
            except (TypeError, ValueError) as error:
                raise UserError(
                    f"`{name}` must be a Keras {kind} or the name of one. Received: {name}={identifier!r}"
                ) from error
            arguments[name] = value.clone() if isinstance(value, keras.Initializer) else value
        return arguments


@dataclasses.dataclass(frozen=True)
class PositionOptions(Options):
    """The options that depend on the distance between a query and a key, and so apply only to self-attention."""

    position_encoding: str | RelativePositionBias | None = None
    sliding_window: int | None = None
    rotary_max_wavelength: float = DEFAULT_MAX_WAVELENGTH

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.position_encoding, RelativePositionBias):
            require_choice("position_encoding", self.position_encoding, (*POSITION_ENCODINGS, None))
        _require_counts(sliding_window=self.sliding_window)
        require_range("rotary_max_wavelength", self.rotary_max_wavelength, above=1, below=math.inf)
        if self.rotary_max_wavelength != DEFAULT_MAX_WAVELENGTH and self.position_encoding != "rotary":
            raise UserError(
                '`rotary_max_wavelength` needs `position_encoding="rotary"`. Received: '
                f"rotary_max_wavelength={self.rotary_max_wavelength}, position_encoding={self.position_encoding!r}"
            )


@dataclasses.dataclass(frozen=True)
class AttentionOptions(DenseOptions, PositionOptions):
    """The options of `MultiHeadAttention`."""

    num_key_value_heads: int | None = None
    attention_scale: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_counts(num_key_value_heads=self.num_key_value_heads)
        if self.attention_scale is not None:
            require_range("attention_scale", self.attention_scale, above=0, below=math.inf)

    def derive_seed(self, name: str) -> int | None:
        """Returns the seed of the sublayer `name`. Sublayers with one seed would draw the same dropout masks."""
        return None if self.seed is None else zlib.crc32(f"{self.seed}/{name}".encode()) >> 1

    def drop_position_options(self) -> Self:
        """Returns a copy without a position encoding or a sliding window."""
        return dataclasses.replace(self, **PositionOptions().get_arguments())


@dataclasses.dataclass(frozen=True)
class BlockOptions(AttentionOptions):
    """The options of the Transformer blocks and their builders."""

    key_dim: int | None = None
    value_dim: int | None = None
    normalization: str = "layer"
    norm_epsilon: float = DEFAULT_EPSILON
    gated_feed_forward: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_counts(key_dim=self.key_dim, value_dim=self.value_dim)
        require_choice("normalization", self.normalization, NORMALIZATION_CLASSES)
        require_range("norm_epsilon", self.norm_epsilon, minimum=0)

    def create_norm(self, **kwargs: Any) -> LayerNorm | RMSNorm:
        """Returns an unbuilt normalization layer. `kwargs` are base layer arguments."""
        return NORMALIZATION_CLASSES[self.normalization](self.norm_epsilon, **kwargs)


OptionsType = TypeVar("OptionsType", bound=Options, covariant=True)
Function = TypeVar("Function", bound=Callable[..., Any])


class LayerWithOptions(Layer, Generic[OptionsType]):
    """A layer that takes the fields of `options_class` as keyword arguments.

    It stores them in `layer_options`, and each in the attribute of its name, from which `get_config` reads it.
    """

    options_class: ClassVar[type[Options]]
    layer_options: OptionsType

    def __init__(self, **kwargs: Any) -> None:
        arguments = {name: kwargs.pop(name) for name in self.options_class.get_names() if name in kwargs}
        super().__init__(**kwargs)
        options: Any = self.options_class(**arguments)
        self.layer_options = options
        for name, value in options.get_arguments().items():
            setattr(self, name, value)

    def build_projection(
        self: "LayerWithOptions[DenseOptions]", input_width: int, units: int, name: str, **kwargs: Any
    ) -> keras.layers.Dense:
        """Calls `build_dense` with the bias, initializers and regularizers of `layer_options`."""
        return self.build_dense(input_width, units, name, **self.layer_options.create_dense_arguments(), **kwargs)


def declare_options(options_class: type[Options]) -> Callable[[Function], Function]:
    """Returns a decorator that lists the fields of `options_class` in the signature of a function with `**kwargs`.

    `help`, `get_config` and `ka.models.build` read that signature.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, variadic_parameter = signature.parameters.values()
        option_parameters = [
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
            for field in dataclasses.fields(options_class)
        ]
        all_parameters = [*parameters, *option_parameters, variadic_parameter]
        vars(function).update(__signature__=signature.replace(parameters=all_parameters))
        return function

    return decorate


def _require_counts(**arguments: Any) -> None:
    for name, value in arguments.items():
        is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if value is not None and not (is_integer and value >= 1):
            raise UserError(f"`{name}` must be an integer of at least 1. Received: {name}={value!r}")
