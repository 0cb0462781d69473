"""Small stand-ins for media, which a page can hold within itself."""

import base64
import io
from dataclasses import dataclass
from typing import Literal

import soundfile
from PIL import Image

from multi_token.media.audio import decode_audio
from multi_token.media.image import decode_image
from multi_token.media.video import decode_video

_FRAMES = 3
_RATE, _SECONDS = 16_000, 15


@dataclass(frozen=True)
class Preview:
    kind: Literal["image", "audio"]
    uri: str
    note: str = ""


def preview(media_type: str, content: object, side: int = 128) -> Preview | None:
    """Made anew from the decoded content, so that nothing of the user's file is passed on as it is."""
    if media_type == "audio":
        samples = decode_audio(content, _RATE)
        soundfile.write(file := io.BytesIO(), samples[: _SECONDS * _RATE].clip(-1, 1), _RATE, format="MP3")
        note = f"the first {_SECONDS} of {len(samples) / _RATE:.0f} seconds" if len(samples) > _SECONDS * _RATE else ""
        return Preview("audio", _uri("audio/mpeg", file), note)
    if media_type not in ("image", "video"):
        return None
    pictures = [decode_image(content)] if media_type == "image" else decode_video(content, _FRAMES)
    for picture in pictures:
        picture.thumbnail((side, side))
    strip = Image.new("RGB", (len(pictures) * pictures[0].width, pictures[0].height))
    for index, picture in enumerate(pictures):
        strip.paste(picture, (index * pictures[0].width, 0))
    strip.save(file := io.BytesIO(), "JPEG", quality=80)
    return Preview("image", _uri("image/jpeg", file))


def _uri(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
