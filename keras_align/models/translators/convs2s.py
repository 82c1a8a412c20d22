"""The convolutional translator."""

import keras

from keras_align import layers
from keras_align.arguments import require_positive
from keras_align.models.mask_layers import MaskOf
from keras_align.models.sizes import Size
from keras_align.runtime.tokenizer import MAX_PIECES


def build_convs2s(
    embedding: layers.TokenEmbedding, size: Size, channels: int | None = None, kernel_size: int = 3
) -> tuple[keras.Model, layers.Decoder]:
    """Builds ConvS2S (Gehring et al., 2017).

    Args:
        embedding: The shared token embedding.
        size: The model's dimensions.
        channels: Width of each block. The default gives about as many parameters as a Transformer of this `size`.
        kernel_size: Width of each convolution kernel.

    Returns:
        `(encoder, decoder)`.
    """
    require_positive(channels=channels, kernel_size=kernel_size)
    channels = channels or size.compute_matching_units(size.num_layers * (4 * kernel_size + 2) + 6)
    encoder_convolutions = [[channels, kernel_size]] * size.encoder_depth
    decoder_convolutions = [[channels, kernel_size]] * size.decoder_depth
    source = keras.Input((None,), dtype="int32", name="source")
    embedded = embedding(source)
    # The initialization assumes embeddings with a standard deviation near 0.1, as the unscaled table has.
    x = layers.LearnedPositions(MAX_PIECES)(keras.layers.Rescaling(size.width**-0.5)(embedded))
    gradient_scale = 1 / (2 * size.decoder_depth)  # each decoder block attends to the encoder
    stack = layers.ConvolutionalEncoder(encoder_convolutions, size.dropout, gradient_scale, return_values=True)
    memory = stack(keras.layers.Dropout(size.dropout)(x))
    encoder = keras.Model(source, (memory, MaskOf()(embedded)), name="encoder")
    decoder = layers.ConvolutionalDecoder(embedding, decoder_convolutions, MAX_PIECES, size.dropout, name="decoder")
    return encoder, decoder
