import io
import re
import struct

import av
import numpy as np
import pytest
import soundfile
from support import SHARED, make_tone, needs_shared, open_feature_store, write_noise

from earmark import EarmarkError
from earmark.audio.discovery import find_audio
from earmark.audio.io import AudioDiagnostics, EncodedAudio, Waveform, iter_mono_blocks, measure_duration, write_wav
from earmark.utils.files import find_free_path

SAMPLE_RATE = 48_000
SWEEP = (0.4 * np.sin(2 * np.pi * np.cumsum(np.linspace(200, 3000, 4 * SAMPLE_RATE)) / SAMPLE_RATE)).astype(np.float32)


@needs_shared
def test_urbansound_files_with_unusual_encodings_load():
    features = open_feature_store(sorted((SHARED / "odd-wavs").glob("*.wav"))).read(range(3))
    assert features.isfinite().all()
    assert (features.amax((1, 2)) > -40).all()


@pytest.mark.parametrize("channel_count", [1, 2])
@pytest.mark.parametrize(
    ("container", "subtype"),
    [
        *(("WAV", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "IMA_ADPCM", "MS_ADPCM")),
        *(("WAVEX", "PCM_24"), ("FLAC", "PCM_16"), ("OGG", "VORBIS"), ("MP3", "MPEG_LAYER_III")),
    ],
)
def test_every_format_decodes_at_the_same_level(tmp_path, container, subtype, channel_count):
    waveform = np.tile(make_tone(2, 44_100), (channel_count, 1)).T
    soundfile.write(tmp_path / "clip", waveform, 44_100, subtype, format=container)
    samples = np.concatenate(list(iter_mono_blocks(tmp_path / "clip", 32_000)))
    assert samples[8000:56_000].std() == pytest.approx(0.5**1.5, rel=0.03)


def encode_libsndfile(file_format, subtype=None, waveform=SWEEP, sample_rate=SAMPLE_RATE):
    soundfile.write(content := io.BytesIO(), waveform, sample_rate, subtype, format=file_format)
    return content.getvalue()


class UnseekableBuffer(io.BytesIO):
    def seekable(self):
        return False


def encode_ffmpeg(file_format, codec, waveform=SWEEP, sample_rate=SAMPLE_RATE, file=None, has_video=False, **options):
    file = file or io.BytesIO()
    with av.open(file, "w", format=file_format, options=options) as container:
        video_stream = container.add_stream("mpeg4", rate=1, width=16, height=16) if has_video else None
        stream = container.add_stream(codec, rate=sample_rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(waveform[None], "fltp", "mono")
        frame.rate, frame.pts = SAMPLE_RATE, 0
        container.mux([*stream.encode(frame), *stream.encode()])
        for _ in range(6 if has_video else 0):
            container.mux(video_stream.encode(av.VideoFrame(16, 16, "yuv420p")))
    return file.getvalue()


def build_wav_with_length(length, riff_length=None):
    content = encode_libsndfile("WAV", "PCM_16")
    riff_length = min(length + 36, 2**32 - 1) if riff_length is None else riff_length
    return content[:4] + struct.pack("<I", riff_length) + content[8:40] + struct.pack("<I", length) + content[44:]


def build_wav_with_trailer(trailer):
    return build_wav_with_length(8 * SAMPLE_RATE) + trailer


def build_rf64_with_length(length):
    content = encode_libsndfile("RF64", "PCM_16")
    return content[:20] + struct.pack("<3Q", length + 96, length, length // 2) + content[44:]


def build_caf_with_length(length):
    before, name, after = encode_libsndfile("CAF").partition(b"data")
    return before + name + struct.pack(">q", length) + after[8:]


def encode_halves(encode, first_argument=SAMPLE_RATE, second_argument=SAMPLE_RATE):
    """Return the two halves of `SWEEP`, encoded separately and concatenated."""
    return encode(SWEEP[: 2 * SAMPLE_RATE], first_argument) + encode(SWEEP[2 * SAMPLE_RATE :], second_argument)


INTACT_FILE_BUILDERS = {
    "zero length": lambda: build_wav_with_length(0),
    "zero length in a correct RIFF": lambda: build_wav_with_length(0, riff_length=8 * SAMPLE_RATE + 36),
    "stale length": lambda: build_wav_with_length(SAMPLE_RATE),
    "streaming length": lambda: build_wav_with_length(2**32 - 1),
    "length with the header": lambda: build_wav_with_length(8 * SAMPLE_RATE + 44),
    "chunk after the audio": lambda: build_wav_with_trailer(b"iXML" + struct.pack("<I", 90_000) + b"x" * 90_000),
    "tag after the audio": lambda: build_wav_with_trailer(b"ID3\4\0" + b"\x7f" * 90_000),
    "text after the audio": lambda: build_wav_with_trailer(b"<?xml version='1.0'?>" + b"<a>text</a>\n" * 9000),
    "truncated chunk after the audio": lambda: build_wav_with_trailer(
        b"iXML" + struct.pack("<I", 99_000) + b"\x90" * 90_000
    ),
    "padding after the audio": lambda: build_wav_with_trailer(bytes(90_000)),
    "caf of stale length": lambda: build_caf_with_length(SAMPLE_RATE),
    "caf of unknown length": lambda: build_caf_with_length(-1),
    "au of stale length": lambda: (
        (content := encode_libsndfile("AU"))[:8] + struct.pack(">I", SAMPLE_RATE) + content[12:]
    ),
    "mp3 with cover art": lambda: b"ID3\3\0\0\0\x10\0\0" + bytes(1 << 18) + encode_libsndfile("MP3"),
    "rf64": lambda: encode_libsndfile("RF64", "PCM_16"),
    "rf64 of zero length": lambda: build_rf64_with_length(0),
    "rf64 of stale length": lambda: build_rf64_with_length(SAMPLE_RATE),
    "w64": lambda: encode_libsndfile("W64"),
    "caf": lambda: encode_libsndfile("CAF"),
    "aiff": lambda: encode_libsndfile("AIFF"),
    "flac": lambda: encode_libsndfile("FLAC"),
    "ogg": lambda: encode_libsndfile("OGG"),
    "mp3": lambda: encode_libsndfile("MP3"),
    "piped wav": lambda: encode_ffmpeg("wav", "pcm_s24le", file=UnseekableBuffer()),
    "piped aiff": lambda: encode_ffmpeg("aiff", "pcm_s16be", file=UnseekableBuffer()),
    "aiff of stale length": lambda: re.sub(rb"(?s)SSND....", b"SSND\0\0\1\0", encode_libsndfile("AIFF"), count=1),
    "joined wav": lambda: encode_halves(lambda waveform, _: encode_libsndfile("WAV", None, waveform)),
    "chained ogg in mono and stereo": lambda: encode_halves(
        lambda waveform, channel_count: encode_libsndfile("OGG", None, np.stack([waveform] * channel_count, 1)), 1, 2
    ),
    "piped flac": lambda: encode_ffmpeg("flac", "flac", file=UnseekableBuffer()),
    "title in Latin-1": lambda: b"ID3\3\0\0\0\0\0\17TIT2\0\0\0\5\0\0\3caf\xe9" + encode_libsndfile("MP3"),
    "flac with a tag": lambda: encode_libsndfile("FLAC") + b"TAG" + bytes(125),
    "opus": lambda: encode_ffmpeg("ogg", "libopus"),
    "chained ogg": lambda: encode_halves(lambda waveform, _: encode_libsndfile("OGG", None, waveform)),
    "joined mp3": lambda: encode_halves(lambda waveform, _: encode_ffmpeg("mp3", "libmp3lame", waveform)),
    "joined mp3 at two rates": lambda: encode_halves(
        lambda waveform, sample_rate: encode_ffmpeg("mp3", "libmp3lame", waveform, sample_rate), SAMPLE_RATE, 32_000
    ),
    "mp3 without a length": lambda: encode_ffmpeg("mp3", "libmp3lame", write_xing="0"),
    "m4a": lambda: encode_ffmpeg("ipod", "aac"),
    "fragmented m4a": lambda: encode_ffmpeg("ipod", "aac", frag_duration="1000000"),
    "webm": lambda: encode_ffmpeg("webm", "libopus"),
    "piped webm": lambda: encode_ffmpeg("webm", "libopus", file=UnseekableBuffer()),
    "mp4 with longer video": lambda: encode_ffmpeg("mp4", "aac", has_video=True),
    "inverted channel": lambda: encode_libsndfile("WAV", None, np.stack([SWEEP, -SWEEP], 1)),
}


def decode_at_16_khz(audio, diagnostics=None):
    return np.concatenate(list(iter_mono_blocks(audio, 16_000, diagnostics)))


def measure_pitch(samples, seconds):
    return np.abs(np.fft.rfft(samples[round(seconds * 16_000) :][:1600])).argmax() * 10


@pytest.mark.parametrize("case", INTACT_FILE_BUILDERS)
def test_intact_file_is_decoded_to_its_end(tmp_path, case):
    content = INTACT_FILE_BUILDERS[case]()
    (tmp_path / "a").write_bytes(content)
    samples = decode_at_16_khz(tmp_path / "a")
    duration = measure_duration(tmp_path / "a")
    assert len(samples) / 16_000 == pytest.approx(duration, abs=0.001) == pytest.approx(4, abs=0.12)
    assert samples.std() == pytest.approx(SWEEP.std(), rel=0.08)
    assert [measure_pitch(samples, seconds) for seconds in (0.45, 3.75)] == pytest.approx([550, 2860], abs=110)
    assert np.array_equal(decode_at_16_khz(EncodedAudio(content, "a")), samples)


@pytest.mark.parametrize(
    "case", ["wav", "rf64", "w64", "caf", "aiff", "flac", "ogg", "opus", "mp3", "webm", "fragmented m4a"]
)
def test_truncated_file_is_decoded_for_inference_but_rejected_for_training(tmp_path, case):
    path = tmp_path / "half.snd"
    content = INTACT_FILE_BUILDERS.get(case, lambda: encode_libsndfile("WAV"))()
    path.write_bytes(content[: len(content) * 3 // 4 + 1])
    diagnostics = AudioDiagnostics(8000)
    samples = decode_at_16_khz(path, diagnostics)
    assert 1.5 < len(samples) / 16_000 < 3.4
    assert measure_pitch(samples, 0.95) == pytest.approx(900, abs=50)
    assert len(diagnostics.list_warnings(path, 2)) == 1
    for read_for_training in (lambda: measure_duration(path), lambda: open_feature_store([path])):
        with pytest.raises(EarmarkError, match=r"half\.snd is truncated"):
            read_for_training()


def test_long_mp3_is_continuous_across_blocks(tmp_path):
    soundfile.write(tmp_path / "a.mp3", make_tone(60, 44_100), 44_100)
    error = np.concatenate(list(iter_mono_blocks(tmp_path / "a.mp3", 44_100))) - make_tone(60, 44_100)
    assert np.abs(error[5000:-5000]).max() < 0.02


def test_uncorrelated_channels_are_averaged():
    channels = np.random.default_rng(0).uniform(-1, 1, (16_000, 3)).astype(np.float32)
    assert np.allclose(decode_at_16_khz(Waveform.from_array(channels, 16_000)), channels.mean(1), atol=1e-6)


@pytest.mark.parametrize(("amplitude", "expected_fraction"), [(0.5, 0.78), (0.1, 0.125)])
def test_out_of_band_energy_includes_rare_calls(amplitude, expected_fraction):
    waveform = 0.2 + 0.0265 * make_tone(10, 192_000) / 0.5
    waveform[600_000:619_200] += amplitude * np.sin(np.arange(19_200))  # 31 kHz, for a hundredth of the time
    decode_at_16_khz(Waveform.from_array(waveform, 192_000), diagnostics := AudioDiagnostics(14_000))
    assert diagnostics.out_of_band_energy / diagnostics.energy == pytest.approx(expected_fraction, abs=0.04)
    messages = diagnostics.list_warnings("bats", 10)
    assert any("above 14 kHz" in message for message in messages) == (expected_fraction > 0.5)


def test_playlist_with_an_audio_extension_opens_no_other_file(tmp_path):
    write_noise(tmp_path / "other.wav", 1)
    (tmp_path / "a.mp3").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(EarmarkError, match="cannot be read as audio"):
        decode_at_16_khz(tmp_path / "a.mp3")


def test_find_audio_returns_audio_files_and_logs_unknown_types(tmp_path, capsys):
    audio_names = ["a.M4A", "b.webm", "c.mp4", "d.caf", "e.w64"]
    for name in [*audio_names, "notes.txt", "map.png", "REC001", "f.wac", ".hidden"]:
        (tmp_path / name).touch()
    assert [path.name for path in find_audio(tmp_path, log_skipped=True)] == audio_names
    assert re.findall(r"/([\w.]+)[,.]\s", capsys.readouterr().err) == ["REC001", "f.wac"]


def test_audio_over_the_wav_size_limit_is_written_as_rf64(tmp_path, monkeypatch):
    monkeypatch.setattr("earmark.audio.io.MAX_WAV_SAMPLES", SAMPLE_RATE)
    for length, expected_format in ((SAMPLE_RATE, "WAV"), (SAMPLE_RATE + 1, "RF64")):
        write_wav(tmp_path / "a.wav", [SWEEP[:length]], SAMPLE_RATE, length)
        assert soundfile.info(tmp_path / "a.wav").format == expected_format
        assert np.array_equal(soundfile.read(tmp_path / "a.wav")[0], SWEEP[:length])
        assert find_free_path(tmp_path / "a.wav").name == "a.wav"


@needs_shared
def test_irregular_files_decode_like_the_plain_wav():
    def measure_levels(path):
        samples = decode_at_16_khz(path, AudioDiagnostics(8000))
        assert len(samples) / 16_000 == pytest.approx(4, abs=0.12), path
        return [samples[8000:24_000].std(), samples[36_000:60_000].std()]

    paths = find_audio(SHARED / "awkward/audio")
    assert len(paths) == 15
    for path in paths:
        assert measure_levels(path) == pytest.approx(measure_levels(path.with_name("plain.wav")), rel=0.2), path


def test_truncation_is_detected_with_cover_art_and_between_ogg_pages_but_not_from_codec_delay():
    opus = INTACT_FILE_BUILDERS["opus"]()
    files = [
        INTACT_FILE_BUILDERS["mp3 with cover art"]()[:-6000],
        opus[: opus.rindex(b"OggS")],
        encode_ffmpeg("matroska", "aac", sample_rate=8000),
    ]
    all_diagnostics = [AudioDiagnostics(8000) for _ in files]
    for content, diagnostics in zip(files, all_diagnostics, strict=True):
        decode_at_16_khz(EncodedAudio(content, "a"), diagnostics)
    assert [diagnostics.is_truncated for diagnostics in all_diagnostics] == [True, True, False]


def test_samples_that_would_overflow_are_rejected():
    with pytest.raises(EarmarkError, match="too large"):
        decode_at_16_khz(Waveform.from_array(np.full(99, 1e20), 16_000))


def encode_with_burst(file_format, codec):
    """Return 20 s of noise with a burst at 17 s."""
    samples = (0.02 * np.random.default_rng(0).standard_normal(20 * SAMPLE_RATE)).astype(np.float32)
    samples[17 * SAMPLE_RATE : 18 * SAMPLE_RATE] += make_tone(1, SAMPLE_RATE)
    return encode_ffmpeg(file_format, codec, samples) if codec else encode_libsndfile(file_format, None, samples)


def find_burst(samples):
    """Return the onset of the burst, in seconds."""
    return np.flatnonzero(np.abs(samples[15 * 16_000 :]) > 0.35)[0] / 16_000 + 15


@pytest.mark.parametrize(
    ("file_format", "codec", "corruptions"),
    [
        ("FLAC", None, ["zeros", "random", "deleted"]),
        ("MP3", None, ["zeros", "random", "deleted"]),  # at a variable bit rate
        ("mp3", "libmp3lame", ["zeros", "random", "deleted"]),
        ("OGG", None, ["zeros", "random", "deleted"]),
        ("webm", "libopus", ["zeros", "deleted"]),
        ("ipod", "aac", ["zeros"]),
        ("adts", "aac", ["zeros"]),
    ],
)
def test_corruption_does_not_move_later_audio(tmp_path, capsys, file_format, codec, corruptions):
    content, path = encode_with_burst(file_format, codec), tmp_path / "a"
    start, end = len(content) * 2 // 10, len(content) * 6 // 10
    replacements = {"zeros": bytes(end - start), "random": np.random.default_rng(0).bytes(end - start), "deleted": b""}
    for corruption in corruptions:
        path.write_bytes(content[:start] + replacements[corruption] + content[end:])
        samples = decode_at_16_khz(path, diagnostics := AudioDiagnostics())
        assert find_burst(samples) == pytest.approx(17, abs=0.2 if file_format == "adts" else 0.03), corruption
        assert sum(end - start for start, end in diagnostics.gaps) == pytest.approx(9, abs=3.5), corruption
        assert measure_duration(path) == pytest.approx(20, abs=0.25)
        assert "corrupt or missing audio" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file_format", "codec"), [("FLAC", None), ("mp3", "libmp3lame"), ("ipod", "aac"), ("OGG", None)]
)
def test_corruption_at_the_start_does_not_move_later_audio(file_format, codec):
    content = bytearray(encode_with_burst(file_format, codec))
    with av.open(io.BytesIO(content)) as container:
        start = next(container.demux()).pos + 20
    content[start : start + 20_000] = np.random.default_rng(0).bytes(20_000)
    samples = decode_at_16_khz(EncodedAudio(bytes(content), "a"), diagnostics := AudioDiagnostics())
    assert (find_burst(samples), bool(diagnostics.gaps)) == (pytest.approx(17, abs=0.05), True)


def test_ogg_capture_that_joins_a_stream_late_has_no_gap():
    pages = [b"OggS" + page for page in encode_with_burst("OGG", None).split(b"OggS")[1:]]
    capture = b"".join(pages[:2] + pages[len(pages) // 2 :])
    for content, seconds in ((capture, 10.5), (INTACT_FILE_BUILDERS["ogg"]() + capture, 14.5)):
        samples = decode_at_16_khz(EncodedAudio(content, "a"), diagnostics := AudioDiagnostics())
        assert (len(samples) / 16_000, diagnostics.gaps) == (pytest.approx(seconds, abs=1.5), [])


@pytest.mark.parametrize("file_format", ["matroska", "mp4"])
def test_timestamp_gap_does_not_move_later_audio(file_format):
    content = io.BytesIO()
    with (
        av.open(io.BytesIO(encode_with_burst(file_format, "aac"))) as source,
        av.open(content, "w", format=file_format) as target,
    ):
        stream = target.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux():
            if packet.pts is not None and not 5 < packet.pts * packet.time_base < 9:
                packet.stream = stream
                target.mux(packet)
    samples = decode_at_16_khz(EncodedAudio(content.getvalue(), "a"), diagnostics := AudioDiagnostics())
    assert find_burst(samples) == pytest.approx(17, abs=0.03)
    assert diagnostics.gaps == [pytest.approx((5, 9), abs=0.05)]


@pytest.mark.parametrize("case", INTACT_FILE_BUILDERS)
def test_intact_file_has_no_gaps(case):
    decode_at_16_khz(EncodedAudio(INTACT_FILE_BUILDERS[case](), "a"), diagnostics := AudioDiagnostics())
    assert diagnostics.gaps == []


def test_intact_flac_whose_header_overstates_its_length_is_not_truncated(tmp_path):
    content = bytearray(write_noise(tmp_path / "a.flac", 3).read_bytes())
    content[22:26] = (16_000 * 5).to_bytes(4)  # the low bits of STREAMINFO's sample count
    (tmp_path / "a.flac").write_bytes(content)
    assert measure_duration(tmp_path / "a.flac") == pytest.approx(3)
    (tmp_path / "a.flac").write_bytes(content[:-100])
    with pytest.raises(EarmarkError, match="is truncated"):
        measure_duration(tmp_path / "a.flac")
