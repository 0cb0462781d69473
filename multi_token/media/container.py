"""Opens audio and video containers with PyAV."""

import io

import av

# Playlist formats are left out on purpose: they make FFmpeg open other files and URLs.
_FORMATS = "mov,matroska,ogg,wav,w64,flac,mp3,aac,aiff,caf,au,amr,asf,avi,flv,mpeg,mpegts,ac3,wv,gif,apng,h264,hevc"


def open_container(content: bytes) -> av.container.InputContainer:
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    return av.open(io.BytesIO(content), mode="r", container_options=options, metadata_errors="ignore")
