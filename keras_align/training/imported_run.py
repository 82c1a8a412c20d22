"""Writing a pretrained checkpoint as a run directory, which every command accepts."""

import logging
import os

from keras_align.data import EncodedCorpus, learn_lexicon
from keras_align.models import Seq2Seq, load_pretrained
from keras_align.training.output_directory import delete_staging_directories, lock_directory, require_empty_directory
from keras_align.training.progress import Progress
from keras_align.training.run_directory import RunDirectory, RunManifest
from keras_align.training.tasks.initial_model import get_tokenizer
from keras_align.training.tasks.sentence_pairs import Pairs
from keras_align.types import FilePath

_logger = logging.getLogger(__name__)

# A pretrained model uses more words than the pairs suggest, and in a wider model each costs a smaller share of a step.
_COMMON_PER_CHANNEL = 8
_MIN_COMMON_COUNT = 1024


def import_run(
    name_or_directory: FilePath, output_directory: FilePath, source_prefix: str = "", pairs: Pairs | None = None
) -> Seq2Seq:
    """Imports a T5 or Marian checkpoint into a run directory, for `load_run`, `init_from` and the command.

    Args:
        name_or_directory: The argument of `ka.models.load_pretrained`.
        output_directory: The run directory. It must be new or empty.
        source_prefix: The argument of `ka.models.load_pretrained`.
        pairs: (source, target) sentences from which to learn the run's lexicon, which a shortlist needs. They do not
            change the model.

    Returns:
        The imported model.
    """
    run = RunDirectory(output_directory)
    with lock_directory(run.path):
        require_empty_directory(run.path)
        delete_staging_directories(run.path)
        model = load_pretrained(name_or_directory, source_prefix)
        lexicon = None
        if pairs is not None:
            corpus = EncodedCorpus(pairs, get_tokenizer(model))
            for message in corpus.describe_skipped_pairs():
                _logger.warning(message)
            lexicon = learn_lexicon(corpus, max(_MIN_COMMON_COUNT, _COMMON_PER_CHANNEL * model.head.embedding.width))
        run.save_model(model)
        if lexicon is not None:
            lexicon.save(run.lexicon_path)
        settings = {"model": model.name, "imported_from": os.fspath(name_or_directory), "source_prefix": source_prefix}
        run.write_manifest(RunManifest(settings, result=Progress(is_complete=True)))
    return model
