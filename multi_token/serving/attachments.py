"""Tells the page what a file is, by its content, and whether the model can take it."""

import contextlib
from collections.abc import Mapping

from multi_token.errors import InputError
from multi_token.media import limits
from multi_token.media.audio import decode_audio
from multi_token.media.image import decode_image, is_image_file
from multi_token.media.previews import preview
from multi_token.media.video import decode_video, has_sound
from multi_token.modalities.base import Modality
from multi_token.settings.text import decode_text, parse_json

_THUMBNAIL = 320
_NAMES = {"image": "a picture", "video": "a video", "audio": "a sound", "text": "a text file"}
_PLURALS = {"image": "pictures", "video": "videos", "audio": "sounds", "text": "documents"}


def inspect_file(content: bytes, modalities: Mapping[str, Modality]) -> dict[str, object]:
    """The modalities that can take it, the likeliest first. Errors read on from the file's name."""
    if not content:
        raise InputError("it is empty")
    kinds = _kinds_of(content)
    fitting = _fitting(kinds, list(modalities.values()))
    if not fitting:
        takes = dict.fromkeys(
            _PLURALS.get(modality.media_type, modality.settings.name) for modality in modalities.values()
        )
        what = _NAMES[kinds[0]] if kinds else "no kind of file that can be read"
        raise InputError(f"it is {what}, and this model takes {' and '.join(takes)}")
    problems = {modality.settings.name: _problem(modality, content) for modality in fitting}
    if not (names := [name for name, problem in problems.items() if problem is None]):
        raise next(problem for problem in problems.values() if problem)
    small = preview(kinds[0], content, _THUMBNAIL) if kinds and kinds[0] in ("image", "video") else None
    return {"kind": kinds[0] if kinds else "file", "modalities": names, "thumbnail": small.uri if small else None}


def _fitting(kinds: list[str], modalities: list[Modality]) -> list[Modality]:
    """Those of its kind, and then those that take any file or, unless it is media, numbers."""
    is_media = bool({"image", "video", "audio"} & set(kinds))
    of_its_kind = [modality for kind in kinds for modality in modalities if modality.media_type == kind]
    others = [modality for modality in modalities if modality.media_type not in _NAMES]
    return of_its_kind + [modality for modality in others if modality.media_type == "file" or not is_media]


def _kinds_of(content: bytes) -> list[str]:
    if is_image_file(content):
        decode_image(content)
        return ["image", "video"] if content.startswith(b"GIF") else ["image"]
    with contextlib.suppress(InputError):
        decode_video(content, 1)
        return ["video", "audio"] if has_sound(content) else ["video"]
    if has_sound(content):
        decode_audio(content, 8_000)
        return ["audio"]
    with contextlib.suppress(InputError):
        limits.enforce(len(content), 4 * limits.MAX_CHARACTERS, "bytes")
        decode_text(content)
        return ["text"]
    return []


def _problem(modality: Modality, content: bytes) -> InputError | None:
    """Pictures, sounds and videos have been decoded already, and a text is one if it decodes."""
    try:
        if modality.media_type == "value":
            parse_json(content)
        elif modality.media_type in ("vector", "signal"):
            modality.decode(content)
    except InputError as error:
        return error
    return None
