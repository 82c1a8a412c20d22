"""Data types that depend on the backend."""

import keras


def get_index_variable_dtype() -> str:
    """Returns the dtype for a variable that holds indices.

    TensorFlow places int32 variables on the CPU, where XLA on a GPU cannot read them. JAX has no int64 by default.
    """
    return "int64" if keras.backend.backend() == "tensorflow" else "int32"
