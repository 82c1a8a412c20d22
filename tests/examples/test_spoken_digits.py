import wave

import numpy as np
import pytest

FREQUENCY_SEQUENCES = [(400, 1200, 2500), (2500, 1200, 400), (1200, 400, 2500)]


def write_tones(path, frequencies, sample_rate, rng):
    durations = rng.integers(sample_rate // 16, sample_rate // 4, len(frequencies))
    phases = 2 * np.pi * np.cumsum(np.repeat(frequencies, durations)) / sample_rate
    with wave.open(str(path), "wb") as wav_file:
        wav_file.setparams((1, 2, sample_rate, 0, "NONE", ""))
        wav_file.writeframes((9000 * np.sin(phases)).astype("<i2").tobytes())


@pytest.mark.integration
def test_tone_sequences_are_classified_by_their_order(run_example, tmp_path):
    rng = np.random.default_rng(0)
    for digit, frequencies in enumerate(FREQUENCY_SEQUENCES):
        for take_index, sample_rate in ((0, 8000), (1, 16000), (5, 8000)):
            write_tones(tmp_path / f"{digit}_synthesizer_{take_index}.wav", frequencies, sample_rate, rng)
    assert "(6 of 6, against 3 references" in run_example("spoken_digits.py", ".")
    assert (tmp_path / "warping.png").exists()


def test_truncated_wav_file_is_reported(run_example, tmp_path):
    (tmp_path / "0_truncated_6.wav").write_bytes(b"RIFF")
    with pytest.raises(SystemExit, match="0_truncated_6.wav is not a complete 16-bit WAV"):
        run_example("spoken_digits.py", ".")
