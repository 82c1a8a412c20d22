"""The name scopes by which the ONNX exporter finds the operations to fuse into one `Attention` node."""

import keras

SEQUENCE_SCOPE = "sequence_attention"
STEP_SCOPE = "step_attention"


def attention_scope(is_step: bool) -> keras.name_scope:
    """Returns the name scope for the attention weights of one decoding step, or of a whole sequence."""
    return keras.name_scope(STEP_SCOPE if is_step else SEQUENCE_SCOPE)
