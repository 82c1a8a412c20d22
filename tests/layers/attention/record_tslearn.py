"""Records the results of tslearn's soft-DTW on seeded signals.

Usage: python record_tslearn.py OUTPUT.npz
"""

import sys

import numpy as np
from tslearn.metrics import SoftDTW, SquaredEuclidean

# (x_length, y_length, width, gamma)
CASES = [(1, 6, 2, 0.1), (9, 13, 3, 10.0), (13, 9, 3, 0.01), (60, 45, 4, 1.0)]


def record_case(generator, x_length, y_length, width, gamma):
    # tslearn computes in float64, on values that float32 represents exactly.
    x = generator.standard_normal((x_length, width)).astype("float32").astype(float)
    y = generator.standard_normal((y_length, width)).astype("float32").astype(float)
    soft_dtw = SoftDTW(SquaredEuclidean(x, y), gamma)
    cost = soft_dtw.compute()
    alignment = soft_dtw.grad()
    return {
        "x": x,
        "y": y,
        "gamma": gamma,
        "cost": cost,
        "alignment": alignment,
        "x_gradient": SquaredEuclidean(x, y).jacobian_product(alignment),
        "y_gradient": SquaredEuclidean(y, x).jacobian_product(alignment.T),
    }


def main(output_path):
    generator = np.random.default_rng(0)
    arrays = {
        f"{case_index}/{name}": value
        for case_index, case in enumerate(CASES)
        for name, value in record_case(generator, *case).items()
    }
    np.savez_compressed(output_path, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
