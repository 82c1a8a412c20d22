"""The Universal Transformer."""

from typing import Any

import keras

from keras_align import layers
from keras_align.arguments import require_positive
from keras_align.errors import UserError
from keras_align.layers.core.options import BlockOptions, declare_options
from keras_align.models.mask_layers import MaskOf
from keras_align.models.sizes import Size

_MAX_TRANSITION_RATIO = 6  # the shared transition runs at every step, so its size dominates the training cost


@declare_options(BlockOptions)
def build_universal(
    embedding: layers.TokenEmbedding,
    size: Size,
    adaptive: bool = False,
    max_steps: int | None = None,
    transition: str = "feed_forward",
    transition_dim: int | None = None,
    norm_first: bool = True,
    ponder_penalty: float | None = None,
    halting_bias: float | None = None,
    halting_scale: float | None = None,
    signal_scale: float = 1.0,
    activation: str = "relu",
    **kwargs: Any,
) -> tuple[keras.Model, layers.Decoder]:
    """Builds the Universal Transformer (Dehghani et al., 2019). Generation also returns `steps` and `source_steps`.

    Args:
        embedding: The shared token embedding.
        size: The model's dimensions.
        adaptive: Whether to use adaptive computation time. The paper's translation results use a fixed depth.
        max_steps: The maximum number of times that each block is applied. Defaults to its side's depth in `size`.
        transition: The transition function, as in `UniversalTransformerBlock`.
        transition_dim: The transition's hidden size. The default gives the Transformer's parameter count, up to six
            times `size.intermediate_dim`.
        norm_first: Whether each sublayer normalizes its input (pre-norm) or its output.
        ponder_penalty: With `adaptive`, the weight of the ponder cost in the loss. Defaults to 0.01.
        halting_bias: With `adaptive`, the halting unit's initial bias. The default, -1, starts at four steps.
        halting_scale: With `adaptive`, the scale of the halting unit's input. The default, `1 / size.width`, makes
            the halting probabilities change slowly.
        signal_scale: The scale of the position and step encodings. A weak signal makes a translator repeat itself.
        activation: The activation of the transition.
        **kwargs: The further options of `TransformerEncoderBlock`, such as `position_encoding` and `normalization`.

    Returns:
        `(encoder, decoder)`.
    """
    options = BlockOptions(**kwargs)
    require_positive(max_steps=max_steps)
    if transition_dim is None:
        # Averaged over encoder and decoder, a layer's attention has as many parameters as 3·width hidden units.
        matching_dim = size.num_layers * size.intermediate_dim + (size.num_layers - 1) * 3 * size.width
        transition_dim = min(matching_dim, _MAX_TRANSITION_RATIO * size.intermediate_dim)
    halting_arguments = {"ponder_penalty": ponder_penalty, "halting_bias": halting_bias, "halting_scale": halting_scale}
    halting_options: dict[str, Any] = {name: value for name, value in halting_arguments.items() if value is not None}
    if adaptive:
        halting_defaults = {"ponder_penalty": 0.01, "halting_bias": -1.0, "halting_scale": 1 / size.width}
        halting_options = halting_defaults | halting_options
    elif halting_options:
        name, value = next(iter(halting_options.items()))
        raise UserError(f"`{name}` has no effect unless `adaptive` is true. Received: {name}={value}")

    def create_block(stack_name: str, step_count: int) -> layers.UniversalTransformerBlock:
        arguments = {**options.get_arguments(), "seed": options.derive_seed(f"{stack_name}/block")}
        return layers.UniversalTransformerBlock(
            num_heads=size.num_heads,
            intermediate_dim=transition_dim,
            max_steps=step_count,
            dropout=size.dropout,
            activation=activation,
            norm_first=norm_first,
            transition=transition,
            adaptive=adaptive,
            signal_scale=signal_scale,
            **halting_options,
            **arguments,
        )

    source = keras.Input((None,), dtype="int32", name="source")
    embedded = keras.layers.Dropout(size.dropout, seed=options.derive_seed("encoder"))(embedding(source))
    memory, source_steps = create_block("encoder", max_steps or size.encoder_depth)(embedded, return_steps=True)
    encoder = keras.Model(source, (memory, MaskOf()(embedded), {"source_steps": source_steps}), name="encoder")
    blocks = [create_block("decoder", max_steps or size.decoder_depth)]
    seed = options.derive_seed("decoder")
    return encoder, layers.TransformerDecoder(embedding, blocks, None, size.dropout, False, seed=seed, name="decoder")
