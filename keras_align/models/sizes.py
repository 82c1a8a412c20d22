"""The sizes that every builder takes."""

import dataclasses

from keras_align.arguments import require_positive, require_range

_UNIT_MULTIPLE = 16


@dataclasses.dataclass(frozen=True)
class Size:
    """The dimensions of a Transformer. Other builders derive theirs from these, for a similar parameter count.

    Attributes:
        width: Size of the embeddings and of each block's output.
        num_layers: Number of blocks in the encoder, and in the decoder.
        intermediate_dim: Hidden size of each feed-forward network.
        num_heads: Number of attention heads.
        dropout: Dropout rate.
        num_encoder_layers: Replaces `num_layers` in the encoder.
        num_decoder_layers: Replaces `num_layers` in the decoder.
    """

    width: int = 128
    num_layers: int = 4
    intermediate_dim: int = 256
    num_heads: int = 4
    dropout: float = 0.1
    num_encoder_layers: int | None = None
    num_decoder_layers: int | None = None

    def __post_init__(self) -> None:
        require_positive(**{name: value for name, value in vars(self).items() if name != "dropout"})
        require_range("dropout", self.dropout, minimum=0, below=1)

    @property
    def encoder_depth(self) -> int:
        """The number of blocks in the encoder."""
        return self.num_encoder_layers or self.num_layers

    @property
    def decoder_depth(self) -> int:
        """The number of blocks in the decoder."""
        return self.num_decoder_layers or self.num_layers

    def compute_matching_units(self, matrix_count: float) -> int:
        """Returns the layer size at which another architecture has as many parameters as this Transformer's blocks.

        Args:
            matrix_count: The architecture's parameter count divided by `units²`.

        Returns:
            The nearest multiple of 16 for `units`.
        """
        parameter_count = self.num_layers * (12 * self.width**2 + 4 * self.width * self.intermediate_dim)
        units = (parameter_count / matrix_count) ** 0.5
        return _UNIT_MULTIPLE * max(1, round(units / _UNIT_MULTIPLE))


PRESETS = {"tiny": Size(), "base": Size(width=512, num_layers=6, intermediate_dim=2048, num_heads=8)}
