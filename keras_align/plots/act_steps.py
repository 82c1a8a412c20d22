"""A bar chart of the ACT step count of each token."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from keras_align.errors import UserError
from keras_align.plots.fonts import prepare_labels
from keras_align.plots.saving import save_figure
from keras_align.types import FilePath

_INCHES_PER_BAR = 0.25


def plot_steps(steps: np.ndarray, tokens: Sequence[str], path: FilePath) -> Figure:
    """Plots one bar per token.

    Args:
        steps: One sentence's `steps` or `source_steps` output (T,), which may be padded.
        tokens: The label of each token.
        path: The output file.

    Returns:
        The saved figure.
    """
    steps = np.asarray(steps)
    if steps.ndim != 1 or not 0 < len(tokens) <= len(steps):
        raise UserError(
            "`steps` must be a vector with a count for each of one sentence's tokens. "
            f"Received: steps.shape={steps.shape}, len(tokens)={len(tokens)}"
        )
    figure = Figure(figsize=(5, 1 + _INCHES_PER_BAR * len(tokens)))
    axes = figure.subplots()
    axes.barh(range(len(tokens)), steps[: len(tokens)])
    labels, text_style = prepare_labels(tokens)
    axes.set_yticks(range(len(tokens)), labels, **text_style)
    axes.set(xlabel="steps", ylim=(len(tokens) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    save_figure(figure, path)
    return figure
