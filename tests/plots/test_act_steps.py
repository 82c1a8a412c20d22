import numpy as np
import pytest

import keras_align as ka


def test_plot_steps_draws_one_bar_per_token(tmp_path):
    (axes,) = ka.plots.plot_steps(np.array([2, 5, 1, 0]), ["a", "$^$", "b"], tmp_path / "steps.png").axes
    assert [bar.get_width() for bar in axes.patches] == [2, 5, 1]
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match=r"steps.shape=\(1, 2\), len\(tokens\)=2"):
        ka.plots.plot_steps(np.array([[2, 5]]), ["a", "b"], tmp_path / "steps.png")
