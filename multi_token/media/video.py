"""Picks frames from a video, upright, trusting only what really decodes."""

from collections.abc import Callable, Iterator
from typing import Any

import av
from PIL import Image

from multi_token.errors import InputError, summary
from multi_token.media import limits
from multi_token.media.container import open_container
from multi_token.media.image import decode_image

Chooser = Callable[[int, int], list[int]]  # (frames in the video, frames wanted) -> their indices
_SEEK_ABOVE_FRAMES = 250


def evenly_spaced(total: int, count: int) -> list[int]:
    """The middle frame of each of `count` equal parts. Frames repeat when there are too few."""
    return [(2 * part + 1) * total // (2 * count) for part in range(count)]


def decode_video(content: Any, count: int, choose: Chooser = evenly_spaced) -> list[Image.Image]:
    """From a file's bytes, or from frames that are already images or arrays."""
    if not isinstance(content, bytes):
        if isinstance(content, dict) or not hasattr(content, "__len__") or len(content) == 0:
            raise InputError("a video must be a path, a URL, a data: URI or a list of frames")
        return [decode_image(content[index]) for index in choose(len(content), count)]
    try:
        times = _packet_times(content)
        if len(times) > _SEEK_ABOVE_FRAMES and None not in times:
            ordered = sorted(time for time in times if time is not None)
            if frames := _seek(content, [ordered[index] for index in choose(len(times), count)]):
                return frames
        found, total = _scan(content, choose(len(times), count))
        if total == 0:
            raise InputError("no frame of the video can be decoded")
        if total != len(times):
            found, _ = _scan(content, choose(total, count))
        return [found[index] for index in choose(total, count)]
    except (av.FFmpegError, ValueError, OSError, KeyError) as error:
        raise InputError(f"it is not video in a supported format, or it is damaged: {summary(error)}") from error


def _video_stream(container: av.container.InputContainer) -> av.VideoStream:
    for stream in container.streams.video:
        if stream.codec_context is not None and not stream.disposition & av.stream.Disposition.attached_pic:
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


def _packet_times(content: bytes) -> list[int | None]:
    """Counts without decoding, since headers often lack the count or get it wrong."""
    times = []
    with open_container(content) as container:
        for packet in _packets(container, _video_stream(container)):
            times.append(packet.pts)
            limits.enforce(len(times), limits.MAX_FRAMES, "frames or more")
    return times


def _scan(content: bytes, wanted: list[int]) -> tuple[dict[int, Image.Image], int]:
    found, total = {}, 0
    with open_container(content) as container:
        for total, frame in enumerate(_frames(container, _video_stream(container)), start=1):
            if total - 1 in wanted:
                found[total - 1] = _upright(frame)
    return found, total


def _seek(content: bytes, times: list[int]) -> list[Image.Image] | None:
    """Decodes only from the key frame before each time. None where the file cannot be read that way."""
    frames = []
    with open_container(content) as container:
        stream = _video_stream(container)
        for time in times:
            try:
                container.seek(time, stream=stream)
                frame = next(frame for frame in _frames(container, stream) if (frame.pts or 0) >= time)
            except (av.FFmpegError, StopIteration):
                return None
            frames.append(_upright(frame))
    return frames


def _upright(frame: av.VideoFrame) -> Image.Image:
    limits.enforce_picture(frame.width, frame.height, limits.MAX_FRAME_PIXELS)
    return frame.to_image().rotate(frame.rotation % 360, expand=True)
