"""The seeds of a sampling search, which takes one per row."""

import secrets

import numpy as np

from .errors import UserError

SAMPLING_OPTIONS = ("temperature", "top_k", "top_p")  # setting any of them selects sampling
SEED_INPUT = "seed"
SEED_COUNT = 2**31  # seeds are taken modulo this
# With these strides, unlike with 1, the calls with the seeds 0, 1, 2, ... share no row seeds.
ROW_SEED_STRIDE = 1_327_217_885
SENTENCE_SEED_STRIDE = 889_516_853


def resolve_seed(seed: int | None, is_sampling: bool) -> int:
    """Validates the `seed` of a call, and returns it. For `None`, returns a random seed."""
    if seed is None:
        return secrets.randbelow(SEED_COUNT)
    require_sampling(is_sampling, seed)
    if not isinstance(seed, int | np.integer):
        raise UserError(f"`seed` must be an integer. Received: {seed=}")
    return int(seed) % SEED_COUNT


def require_sampling(is_sampling: bool, seed: object) -> None:
    """Rejects a `seed` for a search that draws no random numbers."""
    if not is_sampling:
        raise UserError(
            f"`seed` applies only to sampling, which `temperature`, `top_k` or `top_p` selects. Received: {seed=}"
        )


def derive_seed(seed: int, row_index: int, sentence_index: int = 0) -> int:
    """Returns the seed of one sentence of one row, line or image in a call with `seed`. The first one's is `seed`."""
    return (seed + row_index * ROW_SEED_STRIDE + sentence_index * SENTENCE_SEED_STRIDE) % SEED_COUNT


def create_row_seeds(seed: object, row_count: int) -> np.ndarray:
    """Returns int32 (`row_count`,) for a `seed` that is `None`, an integer, or one integer per row."""
    if seed is None or isinstance(seed, int | np.integer):
        first_seed = resolve_seed(seed, is_sampling=True)  # type: ignore[arg-type]
        return np.array([derive_seed(first_seed, index) for index in range(row_count)], np.int32)
    seeds = np.asarray(seed)
    if seeds.shape != (row_count,) or seeds.dtype.kind not in "iu":
        raise UserError(
            f"`seed` must be an integer, or {row_count} integers, one per row. "
            f"Received: seed.shape={seeds.shape}, seed.dtype={seeds.dtype}"
        )
    return (seeds.astype(np.int64) % SEED_COUNT).astype(np.int32)
