"""Decodes compressed audio, and WAV files with a stale length, with FFmpeg. Lost audio keeps its duration."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from earmark.audio.decoding import (
    BLOCK_SAMPLES,
    MAX_OGG_PAGE_BYTES,
    TAG_SIGNATURES,
    Block,
    DecodingError,
    Interval,
    TruncatedAudioError,
    UnterminatedOggError,
    find_audio_start,
    find_next_ogg_stream,
    find_stale_length,
    follows_ogg_header,
    is_flac_excerpt,
    read_last_ogg_page,
)

if TYPE_CHECKING:
    import av

BLOCK_FRAMES = BLOCK_SAMPLES // 8
UNTIMESTAMPED_FORMATS = ("mp3", "aac", "ac3", "eac3")

TOLERANCE_SECONDS, TOLERANCE_SAMPLES = 0.1, 2400  # of the stated duration, because codecs pad and trim
MAX_JITTER_SECONDS = 0.1  # between a container's timestamps and its sample count
MIN_GAP_SECONDS = 0.005
MAX_GAP_SECONDS = 24 * 3600  # a longer jump is a corrupt timestamp
MAX_BIT_RATE_RATIO = 2  # between a corrupt range and the whole stream

MAX_MP3_FRAME_BYTES = 1441
# In kbit/s, by the index in a layer III frame's header.
MPEG_1_BIT_RATES = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
MPEG_2_BIT_RATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


def _is_complete_mp3_frame(frame: bytes, sample_rate: int) -> bool:
    sample_count, bit_rates = (1152, MPEG_1_BIT_RATES) if frame[1] & 8 else (576, MPEG_2_BIT_RATES)
    padding = frame[2] >> 1 & 1
    return len(frame) == 125 * sample_count * bit_rates[frame[2] >> 4] // sample_rate + padding


def estimate_gaps(container: av.container.InputContainer, expected_position: int | None) -> dict[int, float]:
    """Return the seconds lost before each packet that follows a corrupt range, by the packet's byte position.

    `expected_position` is the byte position at which the first packet should start, if it is known.
    """
    import av

    stream = container.streams.audio[0]
    lost_bytes: dict[int, int] = {}
    decoded_bytes, decoded_seconds = 0, 0.0
    follows_tag, last_frame = False, b""
    for packet in container.demux(stream):
        if packet.pos is None:
            continue
        content = bytes(packet).lstrip(b"\0")  # the MP3 decoder skips leading zeros without an error
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            follows_tag |= content.startswith(TAG_SIGNATURES)  # between concatenated files
            continue
        start = packet.pos + packet.size - len(content)
        if expected_position is not None and start > expected_position and not follows_tag:
            lost_bytes[packet.pos] = start - expected_position
        expected_position, follows_tag = packet.pos + packet.size, False
        decoded_bytes += len(content)
        decoded_seconds += sum(frame.samples / frame.rate for frame in frames)
        last_frame = content

    if not lost_bytes:
        return {}
    total_lost_bytes = sum(lost_bytes.values())
    if container.format.name == "aac":  # its demuxer skips corrupt bytes without advancing the packets' positions
        total_lost_bytes += max(0, (container.size or 0) - (expected_position or 0))
    seconds_per_byte = decoded_seconds / decoded_bytes * total_lost_bytes / sum(lost_bytes.values())
    gaps = {position: byte_count * seconds_per_byte for position, byte_count in lost_bytes.items()}
    # Only a LAME header sets `start_time`. Its frame count is exact even at a variable bit rate, or if bytes were
    # deleted, but the shortfall of a truncated file is not all in the gaps.
    if stream.start_time and container.duration:
        scale = (container.duration / 1e6 - decoded_seconds) / sum(gaps.values())
        if scale > 0 and (scale < MAX_BIT_RATE_RATIO or _is_complete_mp3_frame(last_frame, stream.codec_context.rate)):
            return {position: seconds * scale for position, seconds in gaps.items()}
    return gaps


class _Gap(NamedTuple):
    frame_count: int
    channel_count: int
    sample_rate: int


def open_container(file: IO[bytes], **options: str) -> av.container.InputContainer:
    import av

    file.seek(0)
    # A playlist with an audio extension must not open other files or hosts.
    return av.open(file, "r", options={"protocol_whitelist": "none", **options})


def decode_blocks(file: IO[bytes], gaps: list[Interval]) -> Iterator[Block]:
    """Yield the first audio stream. Each corrupt or missing interval is zero-filled and appended to `gaps`."""
    import av

    options = {"ignore_length": "1"} if find_stale_length(file) else {}
    stream_position: int | None = 0
    end = 0.0  # of the last block, in seconds
    while stream_position is not None:
        try:
            with open_container(file, skip_initial_bytes=str(stream_position), **options) as container:
                decoder = _StreamDecoder(container, file)
                for (samples, sample_rate), is_gap in _gather_blocks(decoder.decode_frames()):
                    start, end = end, end + len(samples) / sample_rate
                    if is_gap:
                        gaps.append((gaps.pop()[0] if gaps and gaps[-1][1] == start else start, end))
                    yield samples, sample_rate
                is_complete = bool(options) or decoder.is_complete()
        except av.FFmpegError as error:
            raise DecodingError(f"its format is unknown or its header is corrupt ({error.strerror})") from None
        # FFmpeg stops where a chained Ogg changes its sample rate, channels or codec.
        is_broken_chain = decoder.has_error and decoder.format == "ogg"
        last_position = max(stream_position, decoder.position)
        stream_position = find_next_ogg_stream(file, last_position) if is_broken_chain else None
    page = read_last_ogg_page(file)
    if not is_complete or (page and not page.is_complete):
        raise TruncatedAudioError
    if page and not page.ends_stream:
        raise UnterminatedOggError


def _gather_blocks(frames: Iterator[av.AudioFrame | _Gap]) -> Iterator[tuple[Block, bool]]:
    """Join codec frames into long float blocks, each with whether it is a gap. The format may change mid-stream."""
    import av

    fifo, converter = av.AudioFifo(), av.AudioResampler("fltp")  # converting each short frame separately is slow
    for frame in frames:
        if isinstance(frame, _Gap):
            yield from _drain_fifo(fifo, converter)
            for start in range(0, frame.frame_count, BLOCK_FRAMES):
                shape = min(BLOCK_FRAMES, frame.frame_count - start), frame.channel_count
                yield (np.zeros(shape, np.float32), frame.sample_rate), True
            continue
        frame.pts = None  # the FIFO rejects a jump
        try:
            fifo.write(frame)
        except ValueError:  # its sample rate, layout or sample format differs
            yield from _drain_fifo(fifo, converter)
            fifo, converter = av.AudioFifo(), av.AudioResampler("fltp")
            fifo.write(frame)
        if fifo.samples >= BLOCK_FRAMES:
            yield from _drain_fifo(fifo, converter, BLOCK_FRAMES)
    yield from _drain_fifo(fifo, converter)


def _drain_fifo(fifo: av.AudioFifo, converter: av.AudioResampler, frame_count: int = 0) -> Iterator[tuple[Block, bool]]:
    """Yield blocks of `frame_count` frames while there are enough, or by default all that is left."""
    while frame := fifo.read(frame_count):
        for block in converter.resample(frame):  # the sample rate is unchanged, so it buffers nothing
            yield (np.asarray(block.to_ndarray(), np.float32).T, block.rate), False


class _StreamDecoder:
    """Decodes a container's first audio stream past any corruption, and compares its duration with the header's."""

    def __init__(self, container: av.container.InputContainer, file: IO[bytes]) -> None:
        if not container.streams.audio:
            raise DecodingError("it has no audio stream")
        self.container, self.file = container, file
        self.stream, self.format = container.streams.audio[0], container.format.name
        self.sample_rate, self.bit_rate = self.stream.codec_context.rate or 1, self.stream.codec_context.bit_rate or 0
        self.start_position = self.position = 0  # of the first packet and the last, in bytes
        self.seconds = 0.0  # yielded so far, with gaps
        self.has_error = False  # since the last packet that was decoded
        self._next_timestamp: float | None = None
        self._next_position: int | None = None
        self._first_position: int | None = None  # where the first packet is expected
        self._frame_sizes = 0, 0  # of the last two frames, in samples
        self._previous_position = 0  # the last that differs from `position`

    def decode_frames(self) -> Iterator[av.AudioFrame | _Gap]:
        import av

        measure_gap = self._measure_byte_gap if self.format in UNTIMESTAMPED_FORMATS else self._measure_timestamp_gap
        for packet in self._demux():
            if (position := packet.pos) and position != self.position:
                self._previous_position, self.position = self.position, position
            if not self.start_position:
                self._set_origin(packet)
            try:
                frames = self.stream.decode(packet)
            except av.FFmpegError:
                self.has_error = True
                continue
            for frame in frames:
                if (gap_seconds := measure_gap(packet, frame)) >= MIN_GAP_SECONDS:
                    yield _Gap(round(gap_seconds * frame.rate), frame.layout.nb_channels, frame.rate)
                    self.seconds += gap_seconds
                self.seconds += frame.samples / frame.rate
                self.has_error, self._frame_sizes = packet.is_corrupt, (self._frame_sizes[1], frame.samples)
                yield frame

    def _set_origin(self, packet: av.Packet[av.AudioStream]) -> None:
        """Set where the first frame is expected, so that corruption at the very start is also a gap."""
        self.start_position = self.position
        if self.format == "flac" and not is_flac_excerpt(self.file):
            self._next_timestamp = 0
        elif self.format == "mp3" and self.stream.start_time:  # only a LAME frame precedes the audio
            audio_start = find_audio_start(self.file)
            is_displaced = self.position > audio_start + MAX_MP3_FRAME_BYTES
            self._first_position = self._next_position = audio_start if is_displaced else self.position
        elif self.format.startswith("mov") and packet.pts is not None and packet.time_base:
            self._next_timestamp = max(0, float(packet.pts * packet.time_base))

    def _demux(self) -> Iterator[av.Packet[av.AudioStream]]:
        """Yield packets. The Ogg demuxer fails after one page's length of corrupt bytes, but can be resumed."""
        import av

        for _ in range(1 + (self.container.size or 0) // MAX_OGG_PAGE_BYTES if self.format == "ogg" else 1):
            with suppress(av.FFmpegError):
                yield from self.container.demux(self.stream)
                return
            self.has_error, read_position = True, self.file.tell()
            if self.format == "ogg" and find_next_ogg_stream(self.file, self.position):
                return
            self.file.seek(read_position)

    def _measure_timestamp_gap(self, packet: av.Packet[av.AudioStream], frame: av.AudioFrame) -> float:
        """Return the seconds by which `frame` is late. Lateness within the jitter accumulates until it is a gap."""
        expected, timestamp, gap = self._next_timestamp, frame.time, 0.0
        if timestamp is None or expected is None:
            timestamp = expected if timestamp is None else timestamp
        elif abs(timestamp - expected) < (MIN_GAP_SECONDS if self._is_timestamp_exact() else MAX_JITTER_SECONDS):
            timestamp = expected
        elif 0 < timestamp - expected < MAX_GAP_SECONDS:  # a chained stream may restart its timestamps
            # FFmpeg counts an Ogg stream's first page from zero, even if a capture joined the stream later.
            is_origin = self.format == "ogg" and follows_ogg_header(self.file, self._previous_position)
            gap = 0 if is_origin else timestamp - expected
        self._next_timestamp = None if timestamp is None else timestamp + frame.samples / frame.rate
        return gap

    def _is_timestamp_exact(self) -> bool:
        return self.format == "flac" or self.has_error

    def _measure_byte_gap(self, packet: av.Packet[av.AudioStream], frame: av.AudioFrame) -> float:
        """Return the seconds lost before `packet`, if it does not directly follow the last decoded packet."""
        expected, position = self._next_position, packet.pos
        if position is None or expected == position + packet.size:  # a later frame of the same packet
            return 0
        self._next_position = position + packet.size
        if expected is None or (position == expected and memoryview(packet)[0]):
            return 0
        return self._byte_gaps.get(position, 0)

    @cached_property
    def _byte_gaps(self) -> dict[int, float]:
        """The seconds lost, by packet position. It takes a second pass, which only corrupt or joined streams need."""
        read_position = self.file.tell()
        with open_container(self.file) as container:
            gaps = estimate_gaps(container, self._first_position)
        self.file.seek(read_position)
        return gaps

    def is_complete(self) -> bool:
        """Return whether the stream was decoded to its end, by its stated duration if it has one."""
        if stated_seconds := self._get_stated_seconds():
            # Only a FLAC's final frame is short. Frontier Labs' recorders state exactly twice the length.
            is_doubled = math.isclose(stated_seconds, 2 * self.seconds)
            has_final_frame = self._frame_sizes[1] < self._frame_sizes[0] or is_doubled
            if self.format == "flac" and has_final_frame and not self.has_error:
                return True
            may_start_late = self.format.startswith(("mov", "matroska"))  # as a video's audio may
            end = max(self.seconds, self._next_timestamp or 0) if may_start_late else self.seconds
            return end > stated_seconds - max(TOLERANCE_SECONDS, TOLERANCE_SAMPLES / self.sample_rate)
        return not self.has_error or self.format == "mp3"  # a trailing tag does not decode

    def _get_stated_seconds(self) -> float | None:
        """Return the duration in the header, and not one that FFmpeg estimated from the size and the bit rate."""
        stream, container = self.stream, self.container
        if not (stream.duration and stream.time_base):
            return container.duration / 1e6 if container.duration and len(container.streams) == 1 else None
        seconds = float(stream.duration * stream.time_base)
        if self.format == "mp3":
            audio_bytes = (container.size or 0) - self.start_position
            return seconds if seconds * self.bit_rate / 8 > 1.01 * audio_bytes else None
        return seconds if self.format.startswith(("flac", "mov", "aiff")) else None
