"""Decodes a picture to what a person sees: upright, RGB, transparency on white."""

import contextlib
import io
import math
import threading

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from multi_token.errors import InputError, TooLargeError, summary
from multi_token.media import limits

pillow_heif.register_heif_opener()
if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit is below a 200-megapixel phone photo.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.MAX_PIXELS)

# An explicit list, because Pillow hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "HEIF", "AVIF", "JPEG2000", "PPM", "ICO")
ENOUGH_PIXELS = 16_000_000  # Far more than an encoder takes. Only a picture with four times as many is shrunk.
_LARGE_PIXELS, _STRIP_PIXELS = 40_000_000, 4_000_000
_one_large_picture = threading.Lock()  # Pillow holds four bytes for each pixel of the whole file.


def decode_image(
    content: object, *, drop_alpha: bool = False, enough_pixels: int | None = ENOUGH_PIXELS
) -> Image.Image:
    """From a file's bytes, a Pillow image or an array. Of several pictures in a file, the primary one.

    It is shrunk by the largest whole factor that leaves `enough_pixels`.
    """
    try:
        image = _open(content)
        pixels = image.width * image.height
        limits.enforce_picture(image.width, image.height, limits.MAX_PIXELS)
        with _one_large_picture if pixels > _LARGE_PIXELS else contextlib.nullcontext():
            if enough_pixels and (factor := math.isqrt(pixels // enough_pixels)) > 1:
                image = _shrunk(image, factor, is_ours=image is not content)
            image = _to_eight_bits(ImageOps.exif_transpose(image))
            if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
                image = _apply_profile(image, profile)
            if image.has_transparency_data and not drop_alpha:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image if image.mode == "RGB" else image.convert("RGB")
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise TooLargeError(f"it has more pixels than the limit of {limits.MAX_PIXELS:,}") from error
    except UnidentifiedImageError as error:
        raise InputError(f"it is not an image in a supported format ({', '.join(FORMATS)})") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise InputError(f"the image is damaged: {summary(error)}") from error


def _shrunk(image: Image.Image, factor: int, *, is_ours: bool) -> Image.Image:
    """A strip at a time, so that the whole picture is never copied. JPEG's decoder does part of the work itself."""
    width = image.width
    if is_ours and image.format in ("JPEG", "MPO"):
        image.draft(image.mode, (image.width // factor, image.height // factor))
        factor //= round(width / image.width)
    image.load()
    if image.mode.startswith(("I", "F")):
        mode = image.mode[0]
    else:
        mode = "RGBA" if image.has_transparency_data else image.mode if image.mode in ("L", "CMYK") else "RGB"
    small = Image.new(mode, (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    height = factor * max(1, _STRIP_PIXELS // image.width // factor)
    for top in range(0, image.height, height):
        strip = image.crop((0, top, image.width, min(top + height, image.height)))
        small.paste(strip.convert(mode).reduce(factor), (0, top // factor))
    small.info = {"exif": image.getexif().tobytes(), "icc_profile": image.info.get("icc_profile")}
    return small


def is_image_file(content: bytes) -> bool:
    """By its header alone, so a damaged one is too."""
    try:
        _open(content)
    except UnidentifiedImageError:
        return False
    except Exception:
        return True
    return True


def _open(content: object) -> Image.Image:
    if isinstance(content, Image.Image):
        return content
    if isinstance(content, bytes):
        return Image.open(io.BytesIO(content), formats=FORMATS)
    if hasattr(content, "__array__") or isinstance(content, list):
        array = np.asarray(content)
        return _from_array(np.array(array.tolist()) if array.dtype == object else array)
    raise InputError(f"an image must be a path, a URL or a data: URI, not a {type(content).__name__}")


def _from_array(array: np.ndarray) -> Image.Image:
    """Channels may come last or first. Colours are whole numbers to 255, or fractions to 1."""
    channels = (1, 2, 3, 4)
    if array.ndim == 3 and array.shape[2] not in channels and array.shape[0] in channels:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.size == 0 or (array.ndim == 3 and array.shape[2] not in channels):
        raise InputError(f"an array of shape {array.shape} is not one picture of up to four channels")
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.dtype.kind not in "biuf":
        raise InputError("a picture that is given as a list must hold numbers")
    if array.ndim == 2 and not (array.dtype.kind == "f" and 0 <= array.min() <= array.max() <= 255):  # A deep grey.
        return Image.fromarray(array.astype(np.int32) if array.dtype == np.int64 else array)
    if array.dtype != np.uint8:
        if not 0 <= array.min() <= array.max() <= 255:
            raise InputError("its values lie outside 0 to 1 and 0 to 255. Give the picture before it is normalised")
        fractions = array.dtype.kind in "fb" and array.max() <= 1
        array = np.round(array * 255.0 if fractions else array).astype(np.uint8)
    return Image.fromarray(array)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey images, which Pillow would clip to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    low, high = min(float(values.min()), 0.0), float(values.max())
    if image.mode == "F":
        top = max(high, 1.0)
    elif high < 4096:  # A sensor of 8 to 12 bits in a 16-bit file would otherwise come out black.
        top = 2 ** max(int(high).bit_length(), 8) - 1
    else:
        top = max(high, 65535)
    grey = Image.fromarray(((values - low) * (255 / (top - low))).round().astype(np.uint8))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(np.where(values == clear, 0, 255).astype(np.uint8)))
    return grey


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        return image  # Viewers also fall back to the plain conversion when a profile is broken.
