"""Embeds an image as a sequence of patches."""

from typing import Any

from keras import ops

from keras_align.arguments import require_positive
from keras_align.errors import UserError
from keras_align.layers.base import Layer, declare_inputs, register
from keras_align.types import Shape, Tensor


@register
class PatchEmbedding(Layer):
    """Splits an image into square patches and projects each one: `x_n = W·flatten(patch_n) + b`.

    (Dosovitskiy et al., 2021, "An Image is Worth 16x16 Words", section 3.1.)

    Args:
        patch_size: The side length of a patch, in pixels.
        width: The output width.
        **kwargs: Base layer arguments, such as `name` and `dtype`.

    Call arguments:
        images: Images whose number of rows and columns are static multiples of `patch_size`.

    Returns:
        The patch embeddings in row-major order, without a Keras mask.

    Shapes: `images` (B, rows, columns, C) -> (B, rows·columns / patch_size², width).

    >>> ka.layers.PatchEmbedding(patch_size=4, width=8)(np.ones((2, 8, 12, 3), "float32")).shape
    TensorShape([2, 6, 8])
    """

    def __init__(self, patch_size: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(patch_size=patch_size, width=width)
        self.patch_size = patch_size
        self.width = width

    def build(self, images_shape: Shape) -> None:
        self._validate_image_size(images_shape)
        self.projection = self.build_dense(self.patch_size**2 * images_shape[-1], self.width, "projection")

    @declare_inputs(images="B rows columns C")
    def call(self, images: Tensor) -> Tensor:
        self._validate_image_size(tuple(images.shape))
        _, row_count, column_count, channels = images.shape
        patches_per_row = column_count // self.patch_size
        patch_count = row_count // self.patch_size * patches_per_row
        images = ops.cast(images, self.compute_dtype)
        patch_rows = ops.reshape(images, (-1, self.patch_size, patches_per_row, self.patch_size * channels))
        patches = ops.reshape(ops.transpose(patch_rows, (0, 2, 1, 3)), (-1, self.patch_size**2 * channels))
        return ops.reshape(self.projection(patches), (-1, patch_count, self.width))

    def compute_mask(self, images: Tensor, previous_mask: Tensor | None = None) -> None:
        return None

    def _validate_image_size(self, images_shape: Shape) -> None:
        if any(not size or size % self.patch_size for size in images_shape[1:3]):
            raise UserError(
                f"The rows and columns of `images` must be static multiples of patch_size={self.patch_size}. "
                f"Received: images.shape={images_shape}"
            )
