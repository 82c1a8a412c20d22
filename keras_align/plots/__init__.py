"""Plots of attention weights and of adaptive computation time."""

from keras_align.plots.act_steps import plot_steps
from keras_align.plots.alignment import plot_alignment, plot_translation
from keras_align.plots.caption import plot_caption
from keras_align.plots.caption_result import plot_caption_result

__all__ = ["plot_alignment", "plot_caption", "plot_caption_result", "plot_steps", "plot_translation"]
