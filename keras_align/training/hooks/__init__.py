"""The work that the chief does between training steps."""

from keras_align.training.hooks.averaging import AveragingHook
from keras_align.training.hooks.base import Hook, StepResult
from keras_align.training.hooks.checkpoint import CheckpointHook
from keras_align.training.hooks.logs import LoggingHook
from keras_align.training.hooks.validation import ValidationHook

__all__ = ["AveragingHook", "CheckpointHook", "Hook", "LoggingHook", "StepResult", "ValidationHook"]
