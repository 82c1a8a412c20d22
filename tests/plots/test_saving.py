import numpy as np
import pytest
from matplotlib.figure import Figure

import keras_align as ka
from keras_align.cli.plotting import PLOT_SUFFIXES, LinePlot


@pytest.mark.parametrize("suffix", PLOT_SUFFIXES)
def test_plot_option_replaces_only_files_that_the_package_plotted(tmp_path, suffix):
    path = tmp_path / f"figure{suffix}"
    ka.plots.plot_alignment(np.eye(1), ["a"], ["b"], path)
    LinePlot(path, None)

    Figure(figsize=(1, 1)).savefig(path)
    with pytest.raises(ka.UserError, match="would overwrite"):
        LinePlot(path, None)
