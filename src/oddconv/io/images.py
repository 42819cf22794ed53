"""PNG and JPEG files as a network's input."""

from collections.abc import Sequence

import numpy as np

from oddconv.base.checks import Array
from oddconv.base.memory import check_fits
from oddconv.io.files import PathLike, reading

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
CHANNEL_ORDERS = ("rgb", "bgr", "gray")


def read_image(
    path: PathLike,
    *,
    size: tuple[int, int] | None = None,
    channels: str = "rgb",
    mean: Sequence[float] = (0.0,),
    std: Sequence[float] = (1.0,),
    pixel_max: float = 1.0,
) -> Array:
    """Read an image as float32 [C, H, W]: upright, resized to `size` (height, width), then `(pixel - mean) / std`.

    Pixels run from 0 to `pixel_max`. `mean` and `std` have one value, or one for each of `channels`.

    `channels` is "rgb", "bgr" or "gray".

    >>> from PIL import Image
    >>> from oddconv.io import read_image
    >>> Image.new("RGB", (20, 10), "red").save("red.png")
    >>> image = read_image("red.png", size=(4, 8))
    >>> image.shape, image[:, 0, 0].tolist()
    ((3, 4, 8), [1.0, 0.0, 0.0])
    """
    from PIL import Image, ImageOps

    if channels not in CHANNEL_ORDERS:
        raise ValueError(f"channels must be one of {', '.join(CHANNEL_ORDERS)}, got {channels!r}")
    count = 1 if channels == "gray" else 3
    for name, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, count) or not np.isfinite(values).all():
            raise ValueError(f"{name} needs one finite value, or one per channel of {channels}, got {list(values)}")
    if min(std) <= 0 or not 0 < pixel_max < np.inf:
        raise ValueError(f"std and pixel_max must be positive, got {list(std)} and {pixel_max}")
    if size is not None:
        if len(size) != 2 or min(size) < 1:
            raise ValueError(f"size must be a positive (height, width), got {size}")
        check_fits("the resized image", (count, *size), 4)

    with reading(path, "an image") as file, Image.open(file) as stored:
        image = ImageOps.exif_transpose(stored)
        deep = image.mode.startswith("I")  # 16-bit grey, which a conversion to RGB would clip
        image = image.convert("F") if deep else image.convert("RGBA").convert("L" if count == 1 else "RGB")
        if size is not None:
            image = image.resize(size[::-1], Image.Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(image, np.float32)) / np.float32((65535 if deep else 255) / pixel_max)
    pixels = np.broadcast_to(pixels, (*pixels.shape[:2], count))[..., :: -1 if channels == "bgr" else 1]
    normalised = (pixels - np.array(mean, np.float32)) / np.array(std, np.float32)
    return np.ascontiguousarray(normalised.transpose(2, 0, 1))
