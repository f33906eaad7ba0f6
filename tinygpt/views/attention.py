"""Attention heat maps: a grid of panels, with one row per layer and one column per head."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from tinygpt.console import log_message
from tinygpt.errors import TinyGPTError
from tinygpt.evaluation.attention import Attention
from tinygpt.views.labels import build_token_labels, format_code_point, is_right_to_left

DPI = 100
MAX_CELL_COUNT = 512**2  # about 40 million pixels
DEFAULT_FONT = "DejaVu Sans"  # bundled with matplotlib; covers Latin, Greek, Cyrillic, Hebrew and Arabic script
EXCLUDED_FONT_PREFIXES = ("Last Resort", "cm", "STIX")  # placeholder glyphs, and math fonts

# Sizes in pixels.
MIN_CELL_SIZE = 12
MIN_IMAGE_SIZE = 500
SCREEN_HEIGHT = 800
PADDING = 4
LINE_HEIGHT = 24
COLORBAR_WIDTH = 300
COLORBAR_HEIGHT = 10


def _find_fonts(labels: Iterable[str]) -> tuple[list[str], set[str]]:
    """Return the installed font families that `labels` require, and the characters that no font covers."""
    families = [DEFAULT_FONT]
    missing_characters = {character for label in labels for character in label if character.isprintable()}
    fonts = sorted(
        font_manager.fontManager.ttflist, key=lambda font: (font.name != DEFAULT_FONT, font.style != "normal")
    )
    for font in fonts:
        if not missing_characters or font.name.startswith(EXCLUDED_FONT_PREFIXES):
            continue
        with suppress(OSError, RuntimeError):  # the font was removed after matplotlib cached its font list
            face = font_manager.get_font(font.fname)
            if covered := {character for character in missing_characters if face.get_char_index(ord(character))}:
                families.append(font.name)
                missing_characters -= covered
    return list(dict.fromkeys(families)), missing_characters


def _select_indices(option_name: str, index: int | None, count: int) -> range:
    if index is None:
        return range(count)
    if index >= count:
        raise TinyGPTError(f"--{option_name} is {index}, but the model's {option_name} indices are 0 to {count - 1}.")
    return range(index, index + 1)


def _select_panels(
    attention: Attention, layer: int | None, head: int | None
) -> tuple[np.ndarray, list[str], list[str]]:
    """Return the weights to plot, with shape (rows, columns, queries, keys), the row titles and the column titles."""
    layers = _select_indices("layer", layer, attention.weights.shape[0])
    heads = _select_indices("head", head, attention.weights.shape[1])
    panels = attention.weights[layers.start : layers.stop, heads.start : heads.stop]
    titles = [[f"layer {index}" for index in layers], [f"head {index}" for index in heads]]
    averaged_axes = []
    for axis, axis_name in ((1, "heads"), (0, "layers")):
        if panels.size > MAX_CELL_COUNT and panels.shape[axis] > 1:
            panels = panels.mean(axis=axis, keepdims=True)
            titles[axis] = [f"mean of the {axis_name}"]
            averaged_axes.append(axis_name)
    if averaged_axes:
        log_message(
            f"The plot would exceed {MAX_CELL_COUNT:,} cells, so the {' and '.join(averaged_axes)} are averaged. "
            "Use --layer and --head to select one."
        )
    return panels, titles[0], titles[1]


def _build_axis_labels(attention: Attention) -> tuple[list[str], list[str], FontProperties]:
    """Return the query labels, the key labels and a font that covers all their characters."""
    query_labels = build_token_labels(*attention.queries)
    key_labels = build_token_labels(*attention.keys)
    families, missing_characters = _find_fonts(query_labels + key_labels)
    if missing_characters:
        log_message(
            f"No installed font has glyphs for {' '.join(sorted(missing_characters))}, so the labels show code points. "
            "Install the Noto fonts to display them."
        )
    replacements = {ord(character): format_code_point(character) for character in missing_characters}
    query_labels = [label.translate(replacements) for label in query_labels]
    key_labels = [label.translate(replacements) for label in key_labels]
    return query_labels, key_labels, FontProperties(family=families, size=8)


def _tile_panels(panels: np.ndarray) -> np.ndarray:
    """Return one 2D image with a line of NaN between panels. It renders much faster than one Axes per panel."""
    padded = np.pad(panels, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan)
    row_count, column_count, height, width = padded.shape
    return padded.transpose(0, 2, 1, 3).reshape(row_count * height, column_count * width)[:-1, :-1]


def _measure_max_width(labels: Iterable[str], font: FontProperties) -> int:
    renderer = RendererAgg(1, 1, DPI)
    return int(max(renderer.get_text_width_height_descent(label, font, False)[0] for label in labels))


def plot_attention(attention: Attention, layer: int | None = None, head: int | None = None) -> Figure:
    """Plot the heat maps. The layout is manual, since matplotlib's ticks and auto-layout are slow with 1,000 labels."""
    panels, row_titles, column_titles = _select_panels(attention, layer, head)
    query_labels, key_labels, font = _build_axis_labels(attention)
    is_mirrored = is_right_to_left(attention.keys[0])

    image = _tile_panels(panels)
    cell_size = max(MIN_CELL_SIZE, MIN_IMAGE_SIZE // max(image.shape))
    image_height = cell_size * image.shape[0]
    image_width = cell_size * image.shape[1]
    has_top_labels = image_height > SCREEN_HEIGHT  # the bottom labels are off screen when the top is in view

    margin = _measure_max_width({*query_labels, *key_labels}, font) + 2 * PADDING + LINE_HEIGHT
    top_margin = margin if has_top_labels else LINE_HEIGHT
    figure_width = max(image_width, COLORBAR_WIDTH + LINE_HEIGHT) + margin + LINE_HEIGHT
    figure_height = margin + image_height + top_margin + 3 * LINE_HEIGHT
    figure = Figure(figsize=(figure_width / DPI, figure_height / DPI), dpi=DPI)

    def add_axes(left: int, bottom: int, width: int, height: int) -> Axes:
        return figure.add_axes(
            (left / figure_width, bottom / figure_height, width / figure_width, height / figure_height)
        )

    image_left = figure_width - margin - image_width if is_mirrored else margin
    axes = add_axes(image_left, margin, image_width, image_height)
    colormap = colormaps["viridis"].with_extremes(bad="white", under="0.9")  # masked positions are gray
    # imshow would allocate several float copies of the rendered image.
    mesh = axes.pcolormesh(np.where(image == 0, -1, image), cmap=colormap, norm=PowerNorm(0.5, 0, 1), rasterized=True)
    axes.set_axis_off()
    axes.yaxis.set_inverted(True)
    axes.xaxis.set_inverted(is_mirrored)
    colorbar_axes = add_axes(LINE_HEIGHT, margin + image_height + top_margin + PADDING, COLORBAR_WIDTH, COLORBAR_HEIGHT)
    figure.colorbar(mesh, colorbar_axes, location="top", ticks=[0, 0.1, 0.5, 1], label="attention weight")

    def draw_text(x: float, y: float, text: str, **style: Any) -> None:
        """Draw `text` at (x, y) pixels from the image corner of the first query and key."""
        style = {"ha": "center", "va": "center"} | style
        axes.text(x / cell_size, y / cell_size, text, parse_math=False, **style)

    row_stride = len(query_labels) + 1
    for row, title in enumerate(row_titles):
        draw_text(image_width + LINE_HEIGHT / 2, ((row + 0.5) * row_stride - 0.5) * cell_size, title, rotation=90)
        for index, label in enumerate(query_labels, row * row_stride):
            draw_text(-PADDING, (index + 0.5) * cell_size, label, font=font, ha="left" if is_mirrored else "right")
    column_stride = len(key_labels) + 1
    for column, title in enumerate(column_titles):
        draw_text(((column + 0.5) * column_stride - 0.5) * cell_size, LINE_HEIGHT / 2 - top_margin, title)
        for index, label in enumerate(key_labels, column * column_stride):
            draw_text((index + 0.5) * cell_size, image_height + PADDING, label, font=font, rotation=90, va="top")
            if has_top_labels:
                draw_text((index + 0.5) * cell_size, -PADDING, label, font=font, rotation=90, va="bottom")
    draw_text(image_width / 2, image_height + margin - LINE_HEIGHT / 2, "key token")
    draw_text(LINE_HEIGHT / 2 - margin, image_height / 2, "query token", rotation=90)
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    # In PDF and SVG only the cells are rasterized. At full DPI, a large map would need a gigabyte of memory.
    is_large_vector_image = path.suffix.lower() != ".png" and figure.bbox.height > SCREEN_HEIGHT
    figure.savefig(path, dpi=DPI // 2 if is_large_vector_image else DPI)
