"""Answers bAbI questions with a Universal Transformer that uses adaptive computation time.

    python examples/babi.py tasks_1-20_v1-2.tar.gz --task 2

The argument is the archive of the bAbI tasks (Weston et al., 2015), or a directory that contains its files.
Each line of a story is encoded as one vector. The block is causal, so one forward pass answers all of a story's
questions, each from the preceding lines.
"""

import argparse
import math
import re
import sys
import tarfile
from pathlib import Path

import keras
import numpy as np

import keras_align as ka

WIDTH = 64
NUM_HEADS = 4
INTERMEDIATE_DIM = 128
MAX_STEPS = 5
STORIES_PER_BATCH = 16
PEAK_LEARNING_RATE = 3e-3
UNKNOWN_ID = 1  # 0 is padding
PAPER_PONDER_TIMES = {1: 2.3, 2: 3.1, 3: 3.8}  # Dehghani et al., 2019, for one, two and three supporting facts

Story = list[tuple[list[str], str | None]]  # each line's words, and its answer if it is a question


def read_task(data_path: Path, size: str, task: int, split: str) -> str:
    pattern = f"{'en-10k' if size == '10k' else 'en'}/qa{task}_*_{split}.txt"
    if data_path.is_dir():
        for path in data_path.rglob("*.txt"):
            if path.resolve().match(pattern):
                return path.read_text()
    elif data_path.is_file() and tarfile.is_tarfile(data_path):
        with tarfile.open(data_path) as archive:
            for member in archive:
                if Path(member.name).match(pattern) and (stream := archive.extractfile(member)):
                    return stream.read().decode()
    sys.exit(f"Error: {data_path} is not an archive or directory that contains {pattern}.")


def parse_stories(text: str) -> list[Story]:
    """Discards the line numbers of the supporting facts, so that the answer is the only supervision."""
    stories: list[Story] = []
    for line in filter(None, text.splitlines()):
        sentence, *annotations = line.split("\t")
        line_number, *words = re.findall(r"\w+", sentence.lower())
        if line_number == "1":
            stories.append([])
        stories[-1].append((words, annotations[0] if annotations else None))
    return stories


class StoryDataset(keras.utils.PyDataset):
    """Batches of stories of similar length: word ids (B, lines, words) and answer ids (B, lines), padded with 0."""

    def __init__(self, stories: list[Story], word_to_id: dict[str, int], words_per_line: int) -> None:
        super().__init__()
        self.lengths = np.array([len(story) for story in stories])
        self.word_ids = np.zeros((len(stories), self.lengths.max(), words_per_line), "int32")
        self.answer_ids = np.zeros(self.word_ids.shape[:2], "int32")
        for row, story in enumerate(stories):
            for line_index, (words, answer) in enumerate(story):
                self.word_ids[row, line_index, : len(words)] = [word_to_id.get(word, UNKNOWN_ID) for word in words]
                self.answer_ids[row, line_index] = word_to_id.get(answer, UNKNOWN_ID) if answer else 0
        self.on_epoch_end()

    def __len__(self) -> int:
        return math.ceil(len(self.lengths) / STORIES_PER_BATCH)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        rows = self.order[index * STORIES_PER_BATCH :][:STORIES_PER_BATCH]
        line_count = self.lengths[rows].max()
        return self.word_ids[rows, :line_count], self.answer_ids[rows, :line_count]

    def on_epoch_end(self) -> None:
        self.order = np.argsort(self.lengths + 2 * np.random.random(len(self.lengths)))


def build_models(vocabulary_size: int, words_per_line: int) -> tuple[keras.Model, keras.Model]:
    """Returns a model that outputs each line's logits, and one with shared weights that also outputs step counts."""
    word_ids = keras.Input((None, words_per_line), dtype="int32")
    embedded = keras.layers.Embedding(vocabulary_size, WIDTH, keras.initializers.RandomNormal(stddev=0.5))(word_ids)
    embedded *= keras.ops.cast(keras.ops.expand_dims(word_ids, -1) > 0, embedded.dtype)
    # A line is the sum of its word embeddings, each multiplied by a learned vector for its index in the line.
    lines = keras.layers.EinsumDense("blwd,wd->bld", (None, WIDTH), kernel_initializer="ones")(embedded)
    block = ka.layers.UniversalTransformerBlock(
        NUM_HEADS,
        INTERMEDIATE_DIM,
        MAX_STEPS,
        dropout=0.0,
        halting_bias=-1.0,
        halting_scale=2 / WIDTH,
        signal_scale=0.5,
    )
    states, steps = block(lines, x_mask=word_ids[:, :, 0] > 0, use_causal_mask=True, return_steps=True)
    initialize_word_matching(block.self_attention)
    logits = keras.layers.Dense(vocabulary_size)(states)
    return keras.Model(word_ids, logits), keras.Model(word_ids, [logits, steps])


def initialize_word_matching(attention: ka.layers.MultiHeadAttention) -> None:
    """Sets `W_k = W_q` and `W_o = 0.5 * inverse(W_v)`, so that a line initially copies lines that share its words.

    With a random initialization, neither hop of a two-fact question lowers the loss until the other is learned.
    """
    kernel = attention.query_key_value.kernel.numpy().reshape(WIDTH, NUM_HEADS, 3, -1)
    rotation, _ = np.linalg.qr(np.random.standard_normal((WIDTH, WIDTH)))
    query_kernel = 1.5 * kernel[:, :, 0]
    kernel = np.stack([query_kernel, query_kernel, rotation.reshape(query_kernel.shape)], axis=2)
    attention.query_key_value.kernel.assign(kernel.reshape(WIDTH, -1))
    attention.combine.kernel.assign(0.5 * rotation.T)


def train_model(model: keras.Model, train_dataset: StoryDataset, validation_dataset: StoryDataset, epochs: int) -> None:
    step_count = epochs * len(train_dataset)
    learning_rate = keras.optimizers.schedules.CosineDecay(
        0.0, 0.95 * step_count, alpha=0.1, warmup_target=PEAK_LEARNING_RATE, warmup_steps=0.05 * step_count
    )
    model.compile(
        keras.optimizers.AdamW(learning_rate, weight_decay=0.1, beta_2=0.98, global_clipnorm=1.0),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0),
    )
    model.fit(train_dataset, validation_data=validation_dataset, validation_freq=5, epochs=epochs, verbose=2)


def evaluate_model(model_with_steps: keras.Model, dataset: StoryDataset) -> str:
    """Returns a summary of the error rate and the ponder time."""
    is_error = []
    line_steps = []
    question_steps = []
    for index in range(len(dataset)):
        word_ids, answer_ids = dataset[index]
        logits, steps = model_with_steps.predict_on_batch(word_ids)
        is_question = answer_ids > 0
        is_error.extend((logits.argmax(-1) != answer_ids)[is_question])
        line_steps.extend(steps[steps > 0])
        question_steps.extend(steps[is_question])
    return (
        f"{np.mean(is_error):.1%} error on {len(is_error):,} questions; mean ponder time {np.mean(line_steps):.1f} "
        f"± {np.std(line_steps):.1f} over all lines, {np.mean(question_steps):.1f} over questions"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the bAbI archive, or a directory with its files")
    parser.add_argument("--task", type=int, default=1)
    parser.add_argument("--size", choices=("1k", "10k"), default="10k", help="the number of training questions")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", "--picture", type=Path, help="plot the step count of each line of a test story")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    keras.utils.set_random_seed(arguments.seed)

    stories = parse_stories(read_task(arguments.data, arguments.size, arguments.task, "train"))
    test_stories = parse_stories(read_task(arguments.data, arguments.size, arguments.task, "test"))
    vocabulary = {word for story in stories for words, answer in story for word in (*words, answer) if word}
    word_to_id = {word: word_id for word_id, word in enumerate(sorted(vocabulary), start=UNKNOWN_ID + 1)}
    words_per_line = max(len(words) for story in stories + test_stories for words, _ in story)
    validation_count = max(1, len(stories) // 10)
    train_dataset = StoryDataset(stories[validation_count:], word_to_id, words_per_line)
    validation_dataset = StoryDataset(stories[:validation_count], word_to_id, words_per_line)
    test_dataset = StoryDataset(test_stories, word_to_id, words_per_line)

    model, model_with_steps = build_models(len(word_to_id) + 2, words_per_line)
    train_model(model, train_dataset, validation_dataset, arguments.epochs)
    print(f"validation: {evaluate_model(model_with_steps, validation_dataset)}")
    print(f"test: {evaluate_model(model_with_steps, test_dataset)}")
    if arguments.task in PAPER_PONDER_TIMES:
        print(f"The paper's mean ponder time is {PAPER_PONDER_TIMES[arguments.task]}.")
    if arguments.plot:
        _, steps = model_with_steps.predict_on_batch(test_dataset.word_ids[:1])
        ka.plots.plot_steps(steps[0], [" ".join(words) for words, _ in test_stories[0]], arguments.plot)


if __name__ == "__main__":
    main()
