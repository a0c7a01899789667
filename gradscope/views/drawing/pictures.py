"""Images and heat maps, as colours from 0 to 1."""

import numpy as np
from PIL import Image

_CHANNELS = (1, 3, 4)
_POSITIVE, _NEGATIVE, _NOT_FINITE = (0.92, 0.25, 0.08), (0.1, 0.42, 0.95), (1.0, 0.0, 1.0)
_REGION, _OUTLINED = (0.0, 0.75, 0.25), 160  # its colour, and the least side that it is drawn at
_NINTHS = (
    *("top left", "top", "top right", "left", "centre", "right"),
    *("bottom left", "bottom", "bottom right"),
)


def as_image(values: np.ndarray) -> np.ndarray | None:
    """One example as (height, width, channels), if it has the shape of a picture."""
    if values.dtype == object or values.ndim not in (2, 3) or not values.size:
        return None
    if values.ndim == 2:
        values = values[..., None]
    elif values.shape[-1] not in _CHANNELS and values.shape[0] in _CHANNELS:
        values = np.moveaxis(values, 0, -1)
    return values.astype(float) if min(values.shape[:2]) > 1 else None


def overlay(image: np.ndarray | None, heat: np.ndarray, side: int) -> np.ndarray:
    """A signed map of any resolution, over a pale copy of the image or over a blank."""
    image = np.zeros((*heat.shape, 1)) if image is None else image
    pale = 0.55 + 0.4 * coloured(image, side).mean(axis=-1, keepdims=True)
    height, width = pale.shape[:2]
    heat = _resized(heat[..., None], height, width)
    level = strengths(heat)
    colour = np.where(heat > 0, _POSITIVE, _NEGATIVE)
    mixed = pale + 0.9 * np.abs(level) * (colour - pale)
    return np.where(np.isfinite(heat), mixed, _NOT_FINITE)


def lies_over(region: np.ndarray | None, picture: np.ndarray) -> bool:
    """Whether it has the picture's proportions, as a segmentation does."""
    height, width = picture.shape[:2]
    return region is not None and 0.8 < region.shape[0] * width / (region.shape[1] * height) < 1.25


def outlined(colours: np.ndarray, region: np.ndarray | None) -> np.ndarray:
    """With a line round the region, if that lies over the picture."""
    height, width = colours.shape[:2]
    if region is None or not lies_over(region, colours):
        return colours
    zoom = -(-_OUTLINED // max(height, width))  # so that the line is thinner than a large pixel
    colours = colours.repeat(zoom, axis=0).repeat(zoom, axis=1)
    size, how = (zoom * width, zoom * height), Image.Resampling.BOX
    inside = np.asarray(Image.fromarray(region.astype("f4")).resize(size, how)) > 0
    around = np.lib.stride_tricks.sliding_window_view(np.pad(inside, 2), (5, 5))
    return np.where((inside & ~around.all(axis=(2, 3)))[..., None], _REGION, colours)


def strongest_part(heat: np.ndarray) -> str | None:
    """The ninth of a map that holds most of its positive scores."""
    parts = _resized(
        np.nan_to_num(heat, posinf=0).clip(0).repeat(3, 0).repeat(3, 1)[..., None], 3, 3
    )
    return _NINTHS[parts.argmax()] if parts.any() else None


def washed(levels: np.ndarray) -> np.ndarray:
    """Strengths from -1 to 1 as colours that let the page show through."""
    colours = np.where(levels[..., None] > 0, _POSITIVE, _NEGATIVE)
    return np.concatenate([colours, 0.75 * np.abs(levels[..., None])], axis=-1)


def tint(level: float) -> str:
    """The colour of a strength from -1 to 1, over white."""
    colour = 1 + 0.7 * abs(level) * (np.array(_POSITIVE if level > 0 else _NEGATIVE) - 1)
    return "#" + bytes((255 * colour).round().astype(np.uint8)).hex()


def strengths(values: np.ndarray) -> np.ndarray:
    """From -1 to 1, with the largest few values at the ends. Zero for what is not finite."""
    values = np.where(np.isfinite(values), values, 0)
    sizes = np.abs(values[values != 0])
    peak = np.percentile(sizes, 99.5) if sizes.size else 1
    return np.clip(values / peak, -1, 1)


def coloured(image: np.ndarray, side: int) -> np.ndarray:
    """RGB from 0 to 1, at most `side` pixels each way. The model's own scaling is not known."""
    image = image[..., :3] if image.shape[-1] in _CHANNELS else image.mean(-1, keepdims=True)
    shrink = max(1, max(image.shape[:2]) / side)
    image = _resized(image, *(max(1, round(size / shrink)) for size in image.shape[:2]))
    known = np.isfinite(image).all(axis=-1, keepdims=True)
    finite = image[np.isfinite(image)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    return np.where(known, (image - low) / (high - low or 1), _NOT_FINITE)


def _resized(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Shrinks by averaging, and enlarges by interpolating between the centres of cells."""
    how = Image.Resampling.BOX if height < len(image) else Image.Resampling.BILINEAR
    finite = np.abs(image[np.isfinite(image)])
    unit = finite.max(initial=0) or 1  # Pillow has single precision only
    planes = (Image.fromarray(plane) for plane in np.moveaxis(image / unit, -1, 0).astype("f4"))
    resized = [np.asarray(plane.resize((width, height), how), float) for plane in planes]
    return np.stack(resized, axis=-1) * unit
