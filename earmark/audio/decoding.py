"""Decodes uncompressed audio with libsndfile, and parses the container headers that audio libraries do not expose."""

import io
import os
import re
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

Samples = NDArray[np.float32]
Block = tuple[NDArray[np.float32 | np.int16], int]  # [frames, channels], and their sample rate
Interval = tuple[float, float]  # start and end, in seconds

BLOCK_SAMPLES = 1 << 20
UNCOMPRESSED_SIGNATURES = (b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b"caff", b".snd", b"NIST")
TAG_SIGNATURES = (b"ID3", b"TAG", b"APETAGEX")
OGG_SIGNATURE, MAX_OGG_PAGE_BYTES = b"OggS\0", 1 << 16

STREAMING_SIZES = range(0x7FFF_0000, 0x8000_1000), range(0xFFFF_0000, 1 << 32)  # placeholders for an unknown length
LENGTH_TOLERANCE_BYTES = 1024  # some recorders count their header as audio, or pad the file
MAX_TRUNCATED_CHUNK_BYTES = 1 << 22  # a longer chunk that overruns the file is audio that resembles a chunk header
# By file signature: the offset of the first chunk, the struct format of a chunk's name and length, and the alignment.
CHUNK_LAYOUTS = {b"RIFF": (12, "<4sI", 2), b"RF64": (12, "<4sI", 2), b"FORM": (12, ">4sI", 2), b"caff": (8, ">4sQ", 1)}


class DecodingError(Exception):
    """A file cannot be decoded. The message is the cause alone, and the caller adds the file name."""


class TruncatedAudioError(Exception):
    """A file is truncated. This is raised after all of its audio has been yielded."""


class UnterminatedOggError(TruncatedAudioError):
    """An Ogg stream has no end-of-stream flag. Some encoders never write one, so training accepts the file."""


def open_uncompressed(file: IO[bytes], use_descriptor: bool) -> soundfile.SoundFile | None:
    """Return `file` opened with libsndfile, or None if FFmpeg must decode it."""
    if (signature := file.read(4)) not in UNCOMPRESSED_SIGNATURES:
        return None
    if correction := find_stale_length(file):
        if signature in (b"RIFF", b"RF64"):
            return None
        # FFmpeg can ignore the stated length only in a WAV, so other formats are corrected in an in-memory copy.
        position, corrected_bytes = correction
        file.seek(0)
        file, use_descriptor = io.BytesIO(file.read()), False
        file.seek(position)
        file.write(corrected_bytes)
    file.seek(0)
    try:
        sound_file = soundfile.SoundFile(os.dup(file.fileno()) if use_descriptor else file)  # closes the duplicate
    except soundfile.LibsndfileError:
        return None
    if sound_file.frames and not sound_file.subtype.startswith("MPEG"):
        return sound_file
    sound_file.close()
    return None


def is_truncated(sound_file: soundfile.SoundFile) -> bool:
    """Return whether the header states more data than the file has, which libsndfile reports only in its log."""
    sizes = re.search(r"(?:data|SSND|riff|Riff size|Data Size) *: (\d+) \(should be (\d+)\)", sound_file.extra_info)
    if not sizes:
        return False
    stated_size, actual_size = int(sizes[1]), int(sizes[2])
    is_placeholder = any(stated_size in size_range for size_range in STREAMING_SIZES)
    return stated_size - actual_size > LENGTH_TOLERANCE_BYTES and not is_placeholder


def iter_uncompressed_blocks(sound_file: soundfile.SoundFile) -> Iterator[Block]:
    # NumPy converts 16-bit samples several times faster than libsndfile does.
    dtype = "int16" if sound_file.subtype == "PCM_16" else "float32"
    while len(block := sound_file.read(BLOCK_SAMPLES // sound_file.channels, dtype, always_2d=True)):
        yield block, sound_file.samplerate
    if is_truncated(sound_file):
        raise TruncatedAudioError


class OggPage(NamedTuple):
    is_complete: bool
    ends_stream: bool


def _read_at(file: IO[bytes], position: int, byte_count: int) -> bytes:
    file.seek(position)
    return file.read(byte_count)


def _has_audio_at(file: IO[bytes], position: int, header_format: str, file_size: int) -> bool:
    """Return whether the bytes from `position` are samples, and not a chunk, a tag, text or padding."""
    prefix = _read_at(file, position, 65).removeprefix(b"\0")
    if prefix.startswith(TAG_SIGNATURES) or re.match(rb"(\xef\xbb\xbf)?[\s -~]{60}", prefix):
        return False
    if re.match(rb"(?!RIFF)[\w ]{4}", prefix) and len(prefix) >= struct.calcsize(header_format):
        length = struct.unpack_from(header_format, prefix)[1]
        if length <= file_size - position or length < MAX_TRUNCATED_CHUNK_BYTES:
            return False
    file.seek(position)
    return any(block.strip(b"\0") for block in iter(lambda: file.read(1 << 16), b""))


def iter_chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name, content position and stated length of each top-level chunk of a format in `CHUNK_LAYOUTS`."""
    header, file_size = _read_at(file, 0, 36), file.seek(0, 2)
    position, header_format, alignment = CHUNK_LAYOUTS[header[:4]]
    while (start := position + struct.calcsize(header_format)) <= file_size:
        name, length = struct.unpack(header_format, _read_at(file, position, start - position))
        if name == b"data" and header[12:16] == b"ds64":
            length = int.from_bytes(header[28:], "little")
        yield name, start, length
        position = start + length + length % alignment


def find_stale_length(file: IO[bytes]) -> tuple[int, bytes] | None:
    """Return a byte position and the bytes that correct the header there, if audio continues past its stated length."""
    header, file_size = _read_at(file, 0, 36), file.seek(0, 2)
    if header.startswith(b".snd") and len(header) >= 12:
        end = sum(struct.unpack_from(">II", header, 4))
        return (8, b"\xff" * 4) if file_size - end > LENGTH_TOLERANCE_BYTES else None
    if header[:4] not in CHUNK_LAYOUTS:
        return None
    header_format = CHUNK_LAYOUTS[header[:4]][1]
    for name, start, length in iter_chunks(file):
        if name in (b"data", b"SSND"):
            length = 0 if length == 2**64 - 1 else length  # CAF's placeholder for an unknown length
            end = start + length
            tolerance = LENGTH_TOLERANCE_BYTES if length else 8
            if file_size - end > tolerance and _has_audio_at(file, end, header_format, file_size):
                header_size = struct.calcsize(header_format)
                max_length = 256 ** (header_size - 4) - 1
                return start - header_size, struct.pack(header_format, name, min(file_size - start, max_length))
            return None
    return None


def find_audio_start(file: IO[bytes]) -> int:
    """Return the byte position after any ID3 tags and FLAC metadata blocks. The file's position is preserved."""
    read_position, position = file.tell(), 0
    while (header := _read_at(file, position, 10)).startswith(b"ID3"):
        position += 10 + sum(byte << 7 * index for index, byte in enumerate(header[:5:-1]))
    if header.startswith(b"fLaC"):
        position, is_last = position + 4, False
        while not is_last and (header := _read_at(file, position, 4)):
            position, is_last = position + 4 + int.from_bytes(header[1:]), header[0] >= 128
    file.seek(read_position)
    return position


def is_flac_excerpt(file: IO[bytes]) -> bool:
    """Return whether the first frame has a sync code and a number above 0. The file's position is preserved."""
    read_position, header = file.tell(), _read_at(file, find_audio_start(file), 5)
    file.seek(read_position)
    return header.startswith((b"\xff\xf8", b"\xff\xf9")) and header[4:] != b"\0"


def _get_ogg_page_size(page: bytes) -> int:
    segment_count = page[26] if len(page) > 26 else 0
    return 27 + segment_count + sum(page[27 : 27 + segment_count])


def follows_ogg_header(file: IO[bytes], position: int) -> bool:
    """Return whether a page without audio ends exactly at `position`. The file's position is preserved."""
    read_position, start = file.tell(), max(0, position - MAX_OGG_PAGE_BYTES)
    page = OGG_SIGNATURE + _read_at(file, start, position - start).rpartition(OGG_SIGNATURE)[2]
    file.seek(read_position)
    return len(page) == _get_ogg_page_size(page) and not any(page[6:14])


def read_last_ogg_page(file: IO[bytes]) -> OggPage | None:
    """Return the state of the last page, or None if `file` is not Ogg. Only its pages state a length."""
    if _read_at(file, 0, len(OGG_SIGNATURE)) != OGG_SIGNATURE:
        return None
    tail = _read_at(file, max(0, file.seek(0, 2) - MAX_OGG_PAGE_BYTES), MAX_OGG_PAGE_BYTES)
    page = OGG_SIGNATURE + tail.rpartition(OGG_SIGNATURE)[2]
    is_complete = len(page) >= _get_ogg_page_size(page)
    return OggPage(is_complete, ends_stream=is_complete and bool(page[5] & 4))


def find_next_ogg_stream(file: IO[bytes], position: int) -> int | None:
    """Return the byte position of the next chained stream, if it begins within a few pages after `position`."""
    offset = _read_at(file, position + 1, 4 * MAX_OGG_PAGE_BYTES).find(OGG_SIGNATURE + b"\2")
    return None if offset < 0 else position + 1 + offset
