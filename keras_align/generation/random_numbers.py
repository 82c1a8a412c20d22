"""A counter-based random number generator that gives the same values in every runtime.

It is a Feistel network over the integers modulo a prime, with the seed as its key and a square as its round function
(Albrecht et al., 2016, "MiMC"). It needs no bitwise operators. Every intermediate value is a non-negative int32, since
runtimes differ in overflow and in the division of negative integers.
"""

from keras import ops

from keras_align.backend.indexing import create_range
from keras_align.runtime.seeds import SEED_COUNT
from keras_align.types import Tensor

_MODULUS = 46_337  # the largest prime whose square is below 2³¹
_KEY_BASE = 2048  # a seed has three digits
_ROUND_CONSTANTS = (31_415, 9_265, 35_897, 32_384, 6_264, 33_832, 27_950, 28_841, 19_716)
_DISCARDED_VALUES = 256  # leaves 23 bits, which float32 holds exactly


def generate_uniforms(seeds: Tensor, step_count: Tensor, draw_count: int) -> Tensor:
    """Generates independent, uniformly distributed numbers between 0 and 1.

    Args:
        seeds: int32 (B,). The sign bit is ignored.
        step_count: T.
        draw_count: N, the number of values per step.

    Returns:
        float32 (B, T, N). The value at `[b, t, n]` depends only on `seeds[b]`, t and n.
    """
    seeds = ops.reshape(seeds, (-1, 1, 1))
    is_negative = ops.cast(seeds < 0, "int32")
    seeds = seeds + is_negative * (SEED_COUNT - 1) + is_negative
    key_digits = [seeds // _KEY_BASE**position % _KEY_BASE for position in range(3)]
    left = ops.reshape(create_range(step_count) % _MODULUS, (1, -1, 1))
    right = ops.reshape(create_range(draw_count), (1, 1, -1))
    for round_index, constant in enumerate(_ROUND_CONSTANTS):
        round_key = key_digits[round_index % len(key_digits)] + constant
        left, right = right, (right * right + left + round_key) % _MODULUS
    integers = (right * _MODULUS + left) // _DISCARDED_VALUES
    return ops.cast(integers, "float32") * (_DISCARDED_VALUES / _MODULUS**2)
