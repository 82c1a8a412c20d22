"""The base class of the blocks that wrap attention in residual connections."""

from typing import Any, ClassVar

from keras_align.layers.attention.cache import Cache, get_beam_count
from keras_align.layers.attention.multi_head_attention import MultiHeadAttention, ProjectedMemory
from keras_align.layers.core.normalization import Residual
from keras_align.layers.core.options import (
    AttentionOptions,
    BlockOptions,
    DenseOptions,
    LayerWithOptions,
    Options,
)
from keras_align.types import Shape, Tensor


def call_with_optional_scores(layer: Any, return_scores: bool, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Returns the output of `layer` and its attention weights, or `None` for them: they need memory for T·S values."""
    outputs = layer(*args, return_attention_scores=return_scores, **kwargs)
    return outputs if return_scores else (outputs, None)


class AttentionBlock(LayerWithOptions[BlockOptions]):
    """Creates sublayers from `BlockOptions`, and applies attention with its residual connection.

    A subclass creates the sublayers that it uses. They are attributes of the block itself, because weight paths in
    saved models follow attribute names.
    """

    options_class: ClassVar[type[Options]] = BlockOptions
    self_attention: MultiHeadAttention
    self_residual: Residual
    cross_attention: MultiHeadAttention
    cross_residual: Residual

    def _create_attention(
        self,
        num_heads: int,
        name: str,
        dropout: float = 0.0,
        use_positions: bool = True,
        attention_class: Any = MultiHeadAttention,
    ) -> Any:
        """Returns an unbuilt `attention_class`. Cross-attention passes `use_positions=False`."""
        options = self.layer_options if use_positions else self.layer_options.drop_position_options()
        arguments = {**options.get_arguments(AttentionOptions), "seed": options.derive_seed(name)}
        return attention_class(
            num_heads, options.key_dim, options.value_dim, dropout, **arguments, dtype=self.dtype_policy, name=name
        )

    def _get_feed_forward_arguments(self, name: str) -> dict[str, Any]:
        """Returns the keyword arguments of a `FeedForward`."""
        dense_arguments = self.layer_options.get_arguments(DenseOptions)
        gated = self.layer_options.gated_feed_forward
        return {**dense_arguments, "gated": gated, "dtype": self.dtype_policy, "name": name}

    def _create_residual(self, x_shape: Shape, dropout: float, norm_first: bool, name: str) -> Residual:
        norm = self.layer_options.create_norm(dtype=self.dtype_policy, name="norm")
        seed = self.layer_options.derive_seed(name)
        return Residual(x_shape[-1], dropout, norm_first, norm, seed, dtype=self.dtype_policy, name=name)

    def _apply_self_attention(self, x: Tensor, return_scores: bool, **mask_arguments: Any) -> tuple[Tensor, Tensor]:
        """Returns the updated `x` (B, T, D), and the attention scores (B, H, T, T) or `None`."""
        query = self.self_residual.prepare_input(x)
        attended, scores = call_with_optional_scores(self.self_attention, return_scores, query, **mask_arguments)
        return self.self_residual(x, attended), scores

    def _step_self_attention(self, x: Tensor, index: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        """Returns the updated `x` (R, D) at position `index`, and the cache with that position."""
        query = self.self_residual.prepare_input(x)
        attended, cache = self.self_attention.step_self_attention(query, index, cache)
        return self.self_residual(x, attended), cache

    def _step_cross_attention(self, x: Tensor, memory: ProjectedMemory, cache: Cache) -> tuple[Tensor, Tensor]:
        """Returns the updated `x` (R, D) and its alignment (R, S). `cache` supplies the beam count."""
        query = self.cross_residual.prepare_input(x)
        attended, alignment = self.cross_attention.step_cross_attention(query, memory, get_beam_count(cache))
        return self.cross_residual(x, attended), alignment
