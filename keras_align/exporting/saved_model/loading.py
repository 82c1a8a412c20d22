"""Loads a SavedModel as a `Translator` or a `Captioner`."""

from pathlib import Path

from keras_align.exporting.saved_model.session import SavedModelSession
from keras_align.runtime.captioner import Captioner
from keras_align.runtime.translator import Translator

_TRANSLATOR_BATCH_SIZE = 256


def load_translator(version_directory: Path) -> Translator:
    """Returns a translator that runs the `ids` signature of the version in `version_directory`."""
    session = SavedModelSession(version_directory)
    source_spec = session.manifest.get_source_spec()
    source_spec.require_translator()
    return Translator(
        session.search_ids,
        session.tokenizer,
        _TRANSLATOR_BATCH_SIZE,
        split_sentences=source_spec.split_sentences,
        max_source_length=session.manifest.max_source_length,
        is_sampling=session.manifest.is_sampling,
    )


def load_captioner(version_directory: Path) -> Captioner:
    """Returns a captioner that runs the `pixels` signature of the version in `version_directory`."""
    session = SavedModelSession(version_directory)
    manifest = session.manifest
    manifest.get_source_spec().require_captioner()
    return Captioner(
        session, session.tokenizer, manifest.source_inputs, manifest.metadata, is_sampling=manifest.is_sampling
    )
