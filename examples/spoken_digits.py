"""Aligns two recordings of a spoken digit with soft-DTW, and classifies digits by nearest neighbor.

    python examples/spoken_digits.py free-spoken-digit-dataset/recordings

The directory contains the Free Spoken Digit Dataset (Jackson et al.): WAV files named digit_speaker_index.wav, of
which indices 0 to 4 are the test set. Nothing is trained.
"""

import argparse
import re
import sys
import wave
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_align as ka

WINDOW_SECONDS = 0.032
HOP_SECONDS = 0.02
MAX_FREQUENCY_HZ = 4000
MEL_BAND_COUNT = 24
MFCC_COUNT = 12
TEST_INDICES = range(5)
VALIDATION_INDICES = range(5, 10)
BATCH_SIZE = 150
PADDING_VALUE = -99.0


class Recording(NamedTuple):
    digit: str
    speaker: str
    take_index: int
    log_mel: np.ndarray  # (frames, MEL_BAND_COUNT)

    def compute_mfccs(self) -> np.ndarray:
        """Omits coefficient 0, which encodes only the loudness."""
        angles = np.pi / MEL_BAND_COUNT * np.outer(np.arange(MEL_BAND_COUNT) + 0.5, np.arange(1, MFCC_COUNT + 1))
        return (self.log_mel @ np.cos(angles) / MEL_BAND_COUNT).astype("float32")


def read_recording(path: Path) -> Recording:
    name_match = re.fullmatch(r"(\d)_(.+)_(\d+)", path.stem)
    if not name_match:
        sys.exit(f"Error: {path} is not named digit_speaker_index.wav.")
    try:
        with wave.open(str(path)) as wav_file:
            if wav_file.getsampwidth() != 2:
                raise wave.Error(f"Its sample width is {8 * wav_file.getsampwidth()} bits.")
            frame_bytes = wav_file.readframes(wav_file.getnframes())
            samples = np.frombuffer(frame_bytes, "<i2").reshape(-1, wav_file.getnchannels())
            log_mel = compute_log_mel(samples.mean(axis=1), wav_file.getframerate())
    except (wave.Error, EOFError, ValueError) as error:
        sys.exit(f"Error: {path} is not a complete 16-bit WAV file. {error}")
    return Recording(name_match[1], name_match[2], int(name_match[3]), log_mel)


def compute_log_mel(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    window_length = round(WINDOW_SECONDS * sample_rate)
    hop_length = round(HOP_SECONDS * sample_rate)
    samples = np.pad(samples, (0, max(0, window_length - len(samples))))
    frames = np.lib.stride_tricks.sliding_window_view(samples, window_length)[::hop_length]
    power = np.abs(np.fft.rfft(frames * np.hanning(window_length))) ** 2
    frequencies = np.fft.rfftfreq(window_length, 1 / sample_rate)
    mels = np.log1p(frequencies / 700) / np.log1p(MAX_FREQUENCY_HZ / 700) * (MEL_BAND_COUNT + 1)
    filter_bank = np.maximum(0, 1 - np.abs(mels[:, None] - np.arange(1, MEL_BAND_COUNT + 1)))
    energies = power @ filter_bank
    return np.log(energies / (energies.max() + 1) + 1e-6)


def find_nearest_neighbors(queries: list[Recording], references: list[Recording], gamma: float) -> list[Recording]:
    """Returns, for each query, the reference with the lowest soft-DTW cost per frame."""
    query_input = keras.Input((None, MFCC_COUNT))
    reference_input = keras.Input((None, MFCC_COUNT))
    cost = ka.layers.SoftDTW(gamma)(query_input, keras.layers.Masking(PADDING_VALUE)(reference_input))
    model = keras.Model([query_input, reference_input], cost)

    references = sorted(references, key=lambda recording: len(recording.log_mel))  # minimizes the padding
    lengths = np.array([len(recording.log_mel) for recording in references])
    mfccs = [recording.compute_mfccs() for recording in references]
    batches = [
        keras.utils.pad_sequences(
            mfccs[start : start + BATCH_SIZE], dtype="float32", padding="post", value=PADDING_VALUE
        )
        for start in range(0, len(references), BATCH_SIZE)
    ]
    neighbors = []
    for query in queries:
        query_mfccs = query.compute_mfccs()
        costs = [model.predict_on_batch([np.tile(query_mfccs, (len(batch), 1, 1)), batch]) for batch in batches]
        neighbors.append(references[np.argmin(np.concatenate(costs) / (lengths + len(query_mfccs)))])
    return neighbors


def plot_warping_path(first: Recording, second: Recording, gamma: float, output_path: Path) -> None:
    soft_dtw = ka.layers.SoftDTW(gamma)
    _, alignment = soft_dtw(first.compute_mfccs()[None], second.compute_mfccs()[None], return_alignment=True)
    probabilities = keras.ops.convert_to_numpy(alignment[0])
    y_extent = (0, len(first.log_mel) * HOP_SECONDS)
    x_extent = (0, len(second.log_mel) * HOP_SECONDS)

    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.subplot_mosaic([["first", "path"], [".", "second"]], width_ratios=(1, 4), height_ratios=(4, 1))
    style: dict[str, Any] = {"origin": "lower", "aspect": "auto"}
    image = axes["path"].imshow(probabilities, "Blues", vmin=0, vmax=1, extent=(*x_extent, *y_extent), **style)
    axes["first"].imshow(first.log_mel, "magma", extent=(0, 1, *y_extent), **style)
    axes["second"].imshow(second.log_mel.T, "magma", extent=(*x_extent, 0, 1), **style)
    axes["path"].set(xticks=[], yticks=[])
    axes["first"].set_xticks([])
    axes["second"].set_yticks([])
    axes["first"].set_ylabel(f"“{first.digit}” by {first.speaker}, seconds", parse_math=False)
    axes["second"].set_xlabel(f"“{second.digit}” by {second.speaker}, seconds", parse_math=False)
    figure.colorbar(image, ax=axes["path"], label="alignment probability")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recordings", type=Path, help="the directory of WAV files")
    parser.add_argument("--gamma", type=float, default=0.1, help="the smoothing parameter of soft-DTW")
    parser.add_argument("--plot", "--picture", type=Path, default=Path("warping.png"), help="the plot to write")
    parser.add_argument("--validate", action="store_true", help="evaluate on indices 5 to 9, and exclude the test set")
    arguments = parser.parse_args()
    if not 0 < arguments.gamma < np.inf:
        parser.error("--gamma must be above 0")

    recordings = [read_recording(path) for path in sorted(arguments.recordings.rglob("[!.]*.[wW][aA][vV]"))]
    query_indices = VALIDATION_INDICES if arguments.validate else TEST_INDICES
    queries = [recording for recording in recordings if recording.take_index in query_indices]
    references = [recording for recording in recordings if recording.take_index >= query_indices.stop]
    if not queries or not references:
        sys.exit(f"Error: {arguments.recordings} must have WAV files with indices up to and above {query_indices[-1]}.")

    first = queries[len(queries) * 3 // 4]
    second = max(references, key=lambda recording: (recording.digit == first.digit, recording.speaker != first.speaker))
    plot_warping_path(first, second, arguments.gamma, arguments.plot)
    neighbors = find_nearest_neighbors(queries, references, arguments.gamma)
    correct_count = sum(query.digit == neighbor.digit for query, neighbor in zip(queries, neighbors, strict=True))
    accuracy = correct_count / len(queries)
    print(f"accuracy: {accuracy:.1%} ({correct_count} of {len(queries)}, against {len(references)} references)")
    print(f"The alignment of two recordings is plotted in {arguments.plot}")


if __name__ == "__main__":
    main()
