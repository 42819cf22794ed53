"""A bird's-eye picture of a labelled cloud."""

from pathlib import Path

import numpy as np

from oddconv.base.checks import Array

LABELS = ("ground", "obstacle")
COLOURS = np.array([(66, 160, 245), (255, 150, 40)], np.uint8)  # told apart with any colour vision
_BACKGROUND = (16, 18, 24)
_TEXT = (225, 225, 225)
_WIDTH = 1200
_HEIGHT = 900
_MARGIN = 24


def draw(path: Path, points: Array, labels: Array) -> None:
    """Write a PNG with x to the right and y upwards. Obstacles cover the ground beneath them."""
    from PIL import Image, ImageDraw, ImageFont

    low, high = np.percentile(points[:, :2].astype(np.float64), [0.5, 99.5], axis=0)  # strays would shrink the rest
    scale = 0.95 * min(np.array([_WIDTH, _HEIGHT]) / np.maximum(high - low, 1e-3))
    pixels = (points[:, :2] - (low + high) / 2) * (scale, -scale) + (_WIDTH / 2, _HEIGHT / 2)
    inside = ((pixels >= 0) & (pixels < (_WIDTH - 1, _HEIGHT - 1))).all(1)
    canvas = np.full((_HEIGHT, _WIDTH, 3), _BACKGROUND, np.uint8)
    for label, colour in enumerate(COLOURS):
        x, y = pixels[inside & (labels == label)].astype(int).T
        for dx, dy in np.ndindex(2, 2):
            canvas[y + dy, x + dx] = colour

    image = Image.fromarray(canvas)
    pen = ImageDraw.Draw(image)
    try:
        font = ImageFont.load_default(20)
    except TypeError:  # Pillow 10.0 has one size, and ignores anchors
        font = ImageFont.load_default()
    line = _HEIGHT - _MARGIN
    pen.rectangle((0, line - _MARGIN, _WIDTH, _HEIGHT), _BACKGROUND)
    for place, (name, colour) in enumerate(zip(LABELS, COLOURS, strict=True)):
        left = _MARGIN + 130 * place
        pen.rectangle((left, line - 8, left + 16, line + 8), tuple(colour.tolist()))
        pen.text((left + 24, line), name, _TEXT, font, "lm")
    metres = 10 ** np.floor(np.log10(_WIDTH / 3 / scale))
    start = _WIDTH - _MARGIN - metres * scale
    pen.line((start, line, _WIDTH - _MARGIN, line), _TEXT, 3)
    length = f"{metres:g} m"
    pen.text((start - 10 - pen.textlength(length, font), line), length, _TEXT, font, "lm")
    image.save(path, "PNG", optimize=True)
