"""Reads audio and video containers with PyAV. Imported only when one is decoded, so that `av` may be missing."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO, cast

import numpy as np
from PIL import Image

from multi_token.digests import file_digest
from multi_token.errors import InputError, summary
from multi_token.media import hdr, limits
from multi_token.media.audio import Downmix
from multi_token.media.excerpt import Excerpt

try:
    import av
except ImportError as error:
    raise InputError("this format needs the av package. Install it with: pip install av") from error

logger = logging.getLogger(__name__)
_LEAD_SECONDS = 1.0  # Decoders need a run-up.
ERRORS = (av.FFmpegError, ValueError, OSError, KeyError)  # What a damaged file may raise.
_SEEK_ABOVE_FRAMES = 250
_FAR_FRAMES = 30  # Up to so many are decoded on the way to the next one that is wanted.
_SLIP_SECONDS = 0.05  # A time stamp may be off by less than this with no packet missing.
# Playlist formats are left out on purpose: they make FFmpeg open other files and URLs.
_FORMATS = "mov,matroska,ogg,wav,w64,flac,mp3,aac,aiff,caf,au,amr,asf,avi,flv,mpeg,mpegts,ac3,wv,gif,apng,h264,hevc"


@contextlib.contextmanager
def _open(excerpt: Excerpt) -> Iterator[av.container.InputContainer]:
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    with excerpt.open() as file:
        reader = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)  # No name: the content decides.
        with av.open(
            cast(BinaryIO, reader), mode="r", container_options=options, metadata_errors="ignore"
        ) as container:
            yield container


def _origin(stream: av.stream.Stream) -> float:
    return float((stream.start_time or 0) * (stream.time_base or 0))


def _seek_before(container: av.container.InputContainer, stream: av.stream.Stream, seconds: float) -> None:
    if seconds > _LEAD_SECONDS and stream.time_base:
        container.seek(int((_origin(stream) + seconds - _LEAD_SECONDS) / stream.time_base), stream=stream)


def _seek_by_bytes(container: av.container.InputContainer, stream: av.AudioStream, excerpt: Excerpt) -> float | None:
    """These formats have no index, so FFmpeg would read all that precedes each stretch. Gives the time of arrival,
    from which the time stamps then count.
    """
    if container.format.name not in ("mp3", "aac") or not isinstance(excerpt.source, Path) or excerpt.start < 60:
        return None
    times, places = _packet_places(excerpt.source, file_digest(excerpt.source))
    if not len(times) or excerpt.end + _LEAD_SECONDS > times[-1]:  # Only its own count tells FFmpeg what is padding.
        return None
    packet = np.searchsorted(times, _origin(stream) + excerpt.start - _LEAD_SECONDS) - 1
    container.seek(int(places[packet]), stream=stream, unsupported_byte_offset=True)
    return float(times[packet])


@functools.lru_cache(maxsize=32)
def _packet_places(file: Path, digest: str) -> np.ndarray:
    """The time of every eighth packet, and its place in the file."""
    with _open(Excerpt(file)) as container:
        packets = itertools.islice(container.demux(stream := container.streams.audio[0]), 0, None, 8)
        tick = float(stream.time_base or 0)
        return (
            np.array([(packet.pts * tick, packet.pos) for packet in packets if packet.pts and packet.pos])
            .reshape(-1, 2)
            .T
        )


def _start_of_play(container: av.container.InputContainer) -> float:
    return (container.start_time or 0) / av.time_base


def audio_blocks(excerpt: Excerpt, *, as_played: bool) -> Iterator[tuple[np.ndarray, int]]:
    """Mono samples and their rate. As played, a video is silent wherever its sound has no packets."""
    with _open(excerpt) as container:
        if not container.streams.audio:
            raise InputError("the file has no audio track")
        stream, downmix = container.streams.audio[0], Downmix()
        on_clock = as_played and any(map(_is_moving_picture, container.streams.video))
        origin = _start_of_play(container) if on_clock else _origin(stream)
        position = excerpt.start if on_clock else None
        if (landed := _seek_by_bytes(container, stream, excerpt)) is None:
            _seek_before(container, stream, excerpt.start + origin - _origin(stream))
        for index, frame in enumerate(_audio_frames(container, stream)):
            time = (frame.time or 0) + (landed or 0) - origin
            if position is None:
                position = time if excerpt.start > _LEAD_SECONDS else 0.0
            elif on_clock and frame.time is not None and (time > position + _SLIP_SECONDS or not index):
                yield from _silence(min(time, excerpt.end) - max(position, excerpt.start), frame.sample_rate)
                position = time
            for planar in av.AudioResampler(format="fltp").resample(frame):
                planes = [np.frombuffer(bytes(plane), np.float32, planar.samples) for plane in planar.planes]
                rate = planar.sample_rate
                first, last = (
                    round(np.clip((time - position) * rate, 0, planar.samples)) for time in (excerpt.start, excerpt.end)
                )
                if first < last:
                    yield downmix(np.stack(planes).T[first:last]), rate
                position += planar.samples / rate
            if position >= excerpt.end:
                return
        if on_clock and position is not None and not excerpt.is_whole:
            end = min(excerpt.end, (container.duration or 0) / av.time_base)
            yield from _silence(end - max(position, excerpt.start), stream.sample_rate)


def _silence(seconds: float, rate: int) -> Iterator[tuple[np.ndarray, int]]:
    """A second at a time, so that the limit on a clip's length holds whatever a time stamp claims."""
    count = round(seconds * rate)
    for first in range(0, count, rate or 1):
        yield np.zeros(min(rate, count - first), np.float32), rate


def _audio_frames(container: av.container.InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    """A player skips a bad packet, such as the tag where two MP3 files were joined."""
    total = damaged = 0
    for packet in container.demux(stream):
        total += packet.size
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            damaged += packet.size
    if damaged > limits.MAX_DAMAGED_SHARE * total:
        raise InputError(f"it is damaged: {damaged / total:.0%} of it cannot be decoded")
    if damaged:
        logger.warning("Skipped %d damaged bytes of a recording of %d.", damaged, total)


def shown_frames(
    excerpt: Excerpt, count_for: Callable[[int, float], int]
) -> tuple[list[Image.Image], list[float]] | None:
    """What is on the screen at evenly spaced times, and those times. None for a file with no time stamps.

    `count_for` tells how many are wanted of so many frames in so many seconds.
    """
    with _open(excerpt) as container:
        stream = _video_stream(container)
        origin, tick = _start_of_play(container), float(stream.time_base or 0)
        stamps, last = [], (-math.inf, 0)
        _seek_before(container, stream, excerpt.start + origin - _origin(stream))
        for packet in _packets(container, stream):
            if packet.pts is None:
                return None
            if not packet.is_discard:  # An edit list hides it.
                stamps.append(packet.pts)
                limits.enforce(len(stamps), limits.MAX_FRAMES, "frames or more")
                last = max(last, (packet.pts, packet.duration or 0))  # Others' durations go by the order of decoding.
            if packet.pts * tick - origin > excerpt.end + _LEAD_SECONDS:  # Frames are stored a little out of order.
                break
        if not stamps:
            return None
        stamps.sort()
        times = np.array(stamps) * tick - origin
        period = float(np.median(np.diff(times))) if len(times) > 1 else 1 / float(stream.average_rate or 25)
        reached = times[-1] + (last[1] * tick or period)
        if not excerpt.is_whole:  # The last frame stays while the sound goes on.
            reached = max(reached, (container.duration or 0) / av.time_base)
        seconds = min(reached, excerpt.end) - excerpt.start
        excerpt.check_length(max(seconds, 0))
        count = count_for(max(1, round(seconds / max(period, 1e-3))), seconds)
        wanted = excerpt.start + (np.arange(count) + 0.5) * seconds / count
        places = (np.searchsorted(times, wanted + period / 20, "right") - 1).clip(0)
    seeks = len(stamps) > _SEEK_ABOVE_FRAMES or not excerpt.is_whole
    find = functools.partial(_frames_at, excerpt, stamps, places.tolist())
    frames = (seeks and find(seeks=True)) or find(seeks=False) or []
    shown = np.where(np.abs(wanted - times[places]) < period, times[places], wanted)
    return frames, (shown - excerpt.start).clip(0).round(6).tolist()


def _frames_at(excerpt: Excerpt, stamps: list[int], places: list[int], *, seeks: bool) -> list[Image.Image] | None:
    """For each place among the stamps its frame, or if that is damaged the nearest that decodes.

    None where seeking has gone wrong.
    """
    found: dict[int, Image.Image] = {}
    with _open(excerpt) as container:
        stream = _video_stream(container)
        frames, frame = _frames(container, stream), None
        for place in dict.fromkeys(places):
            if seeks and (not found or place - max(found) > _FAR_FRAMES):
                try:
                    container.seek(stamps[place], stream=stream)
                except av.FFmpegError:
                    return None
                frames = _frames(container, stream)
                if (frame := next(frames, None)) is None or (frame.pts or 0) > stamps[place]:
                    return None
            while (frame is None or (frame.pts or 0) < stamps[place]) and (following := next(frames, None)):
                frame = following
            if frame is None:
                raise InputError("no frame of the video can be decoded")
            found[place] = _as_displayed(frame, stream, len(places))
    return [found[place] for place in places]


def _as_displayed(frame: av.VideoFrame, stream: av.VideoStream, count: int) -> Image.Image:
    limits.enforce_picture(frame.width, frame.height, limits.MAX_FRAME_PIXELS)
    factor = math.ceil(math.sqrt(count * frame.width * frame.height / limits.MAX_CLIP_PIXELS))
    if frame.color_trc in hdr.TRANSFERS:
        picture = Image.fromarray(hdr.tone_mapped(frame.to_ndarray(format="rgb48le"), frame.color_trc)).reduce(factor)
    else:
        picture = frame.to_image().reduce(factor)
    if (aspect := float(stream.sample_aspect_ratio or 1)) != 1 and 0.1 < aspect < 10:
        picture = picture.resize((max(1, round(picture.width * aspect)), picture.height), Image.Resampling.BICUBIC)
    return picture.rotate(frame.rotation % 360, expand=True)


def video_frames(excerpt: Excerpt, choose: Callable[[int, float], list[int]]) -> tuple[list[Image.Image], list[float]]:
    """Upright frames as they are stored, and their times. `choose` picks from the frames and seconds that decode."""
    stamps, tick, period = _packet_times(excerpt)
    ordered = sorted(stamp for stamp in stamps if stamp is not None)
    is_timed = bool(stamps) and len(ordered) == len(stamps)

    def time_of(index: int) -> float:
        return (ordered[index] - ordered[0]) * tick if is_timed and index < len(ordered) else index * period

    def choose_among(total: int) -> list[int]:
        return choose(total, time_of(max(total - 1, 0)) + period)

    chosen = choose_among(len(stamps))
    if is_timed and (len(stamps) > _SEEK_ABOVE_FRAMES or not excerpt.is_whole):
        frames = _seek(excerpt, [ordered[index] for index in chosen])
        if frames:
            return frames, [time_of(index) for index in chosen]
    if not excerpt.is_whole:
        raise InputError("this video cannot be read by time. Cut it first, or save it as MP4")
    found, total = _scan(excerpt, chosen)
    if total == 0:
        raise InputError("no frame of the video can be decoded")
    if total != len(stamps):
        found, _ = _scan(excerpt, chosen := choose_among(total))
    return [found[index] for index in chosen], [time_of(index) for index in chosen]


def has_sound(excerpt: Excerpt) -> bool:
    with _open(excerpt) as container:
        return bool(container.streams.audio)


def _is_moving_picture(stream: av.VideoStream) -> bool:
    return stream.codec_context is not None and not stream.disposition & av.stream.Disposition.attached_pic


def _video_stream(container: av.container.InputContainer) -> av.VideoStream:
    for stream in container.streams.video:
        if _is_moving_picture(stream):
            limits.enforce(stream.width * stream.height, limits.MAX_FRAME_PIXELS, "pixels a frame")
            stream.codec_context.options = {"max_pixels": str(limits.MAX_FRAME_PIXELS)}
            return stream
    raise InputError("the file has no video track that can be decoded")


def _packets(container: av.container.InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    try:
        yield from (packet for packet in container.demux(stream) if packet.size)
    except (av.FFmpegError, IndexError):
        return  # A cut-off file ends here.


def _frames(container: av.container.InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    for packet in _packets(container, stream):
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            continue
    yield from stream.decode(None)


def _packet_times(excerpt: Excerpt) -> tuple[list[int | None], float, float]:
    """Each frame's stamp, and the seconds in a tick and in a usual frame. Headers often get the count wrong."""
    times, reached = [], 0.0
    with _open(excerpt) as container:
        stream = _video_stream(container)
        _seek_before(container, stream, excerpt.start)
        for packet in _packets(container, stream):
            seconds = float((packet.pts or 0) * (stream.time_base or 0)) - _origin(stream)
            if excerpt.is_whole or packet.pts is None or excerpt.start <= round(seconds, 6) < excerpt.end:
                times.append(packet.pts)
                limits.enforce(len(times), limits.MAX_FRAMES, "frames or more")
            reached = max(reached, seconds + float((packet.duration or 0) * (stream.time_base or 0)))
            if seconds > excerpt.end + _LEAD_SECONDS:  # Frames are stored a little out of order.
                break
        excerpt.check_length(reached - excerpt.start if times else 0)
        return times, float(stream.time_base or 0), 1 / float(stream.average_rate or 25)


def _scan(excerpt: Excerpt, wanted: list[int]) -> tuple[dict[int, Image.Image], int]:
    found, total = {}, 0
    with _open(excerpt) as container:
        for total, frame in enumerate(_frames(container, _video_stream(container)), start=1):
            if total - 1 in wanted:
                found[total - 1] = _upright(frame, len(wanted))
    return found, total


def _seek(excerpt: Excerpt, times: list[int]) -> list[Image.Image] | None:
    """Decodes only from the key frame before each time. None where the file cannot be read that way."""
    frames = []
    with _open(excerpt) as container:
        stream = _video_stream(container)
        for time in times:
            try:
                container.seek(time, stream=stream)
                frame = next(frame for frame in _frames(container, stream) if (frame.pts or 0) >= time)
            except (av.FFmpegError, StopIteration):
                return None
            frames.append(_upright(frame, len(times)))
    return frames


def _upright(frame: av.VideoFrame, count: int) -> Image.Image:
    """One of `count` frames that are kept."""
    limits.enforce_picture(frame.width, frame.height, limits.MAX_FRAME_PIXELS)
    factor = math.ceil(math.sqrt(count * frame.width * frame.height / limits.MAX_CLIP_PIXELS))
    return frame.to_image().reduce(factor).rotate(frame.rotation % 360, expand=True)


def reason(error: Exception) -> str:
    """Without FFmpeg's error number, and its name for a file in memory."""
    return error.strerror if isinstance(error, av.FFmpegError) and error.strerror else summary(error)
