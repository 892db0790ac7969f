"""Decodes what the native decoder cannot. The geometry and the resize stay native."""

import errno
import functools
import io

from .. import _native
from . import gaps

Header = tuple[int, int, bytes]  # width, height, EXIF block
Decoded = tuple[Header, int, bytes]  # with how many times smaller its RGB bytes are


def decode(images: _native.ImageSet, file: bytes, key: int) -> Decoded:
    """Raises nothing of its own but `BadImage`."""
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError:
        problem = "needs Pillow to decode it. Run `pip install pillow`."
        raise _native.BadImage(0, problem) from None
    try:
        return gaps.load_whole(file, functools.partial(_load, images, key))
    except _native.BadImage:
        raise
    except UnidentifiedImageError:
        code, problem = 0, "is no image of a known format, or is truncated. Replace or remove it."
    except Image.DecompressionBombError as error:
        code, problem = 0, f"claims too many pixels. {error}"
    except MemoryError:
        code, problem = errno.ENOMEM, "needs more memory than is left. Use fewer workers."
    except Exception as error:  # each format fails in its own ways
        said = str(error).encode(errors="replace").decode() or type(error).__name__
        code, problem = 0, f"is truncated or damaged ({said}). Replace or remove it."
    raise _native.BadImage(code, problem)


def _load(images: _native.ImageSet, key: int, file: io.BytesIO, may_reduce: bool) -> Decoded:
    from PIL import Image

    with Image.open(file) as image:
        width, height = image.size
        exif = image.info.get("exif")
        # Only a JPEG's EXIF block is sure to be known by now. This also checks the size.
        reduction = images.reduction((width, height, _block(exif)), key)
        smaller = width // reduction, height // reduction
        drafted = may_reduce and reduction > 1 and image.draft(None, smaller)
        image.load()
        if drafted:
            reduction = round(width / drafted[1][2])
        else:
            (width, height), reduction = image.size, 1
        # Pillow has turned a TIFF itself.
        exif = None if image.format == "TIFF" else image.info.get("exif")
        image.info.pop("transparency", None)  # dropped like any alpha, with no warning
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        return (width, height, _block(exif)), reduction, rgb.tobytes()


def _block(exif: object) -> bytes:
    return exif if isinstance(exif, bytes) else b""
