"""Reading an image as a viewer shows it."""

import warnings
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from filterloop.errors import Broken

# Some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def read_image(file: IO[bytes]) -> Image.Image:
    """Upright, in RGB, with white behind whatever is transparent."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=[name for name in _FORMATS if name in _readable()])
            image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)
    except UnidentifiedImageError:
        raise Broken(f"the file is not an image ({', '.join(_FORMATS)})") from None
    except Image.DecompressionBombError:
        raise Broken(f"the image has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise Broken("the image is cut short or damaged", str(error)) from None


def _readable() -> set[str]:
    return set(Image.registered_extensions().values())


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip these at 255, which leaves a white page.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode.startswith("I") else (1 if values.max() <= 1 else 255)
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
