"""The style sheet, figure saving and the pieces that several figures share."""

from collections.abc import Iterable
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch
from matplotlib.rcsetup import cycler

Point = tuple[float, float]

#: Widths in inches of a journal's column and page. Figures are drawn at their final size.
COLUMN, PAGE = 3.5, 7.2

#: Okabe and Ito's colour-blind-safe palette.
BLUE, VERMILION, GREEN, PURPLE = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY, BLACK, GREY = "#E69F00", "#56B4E9", "#000000", "#7F7F7F"
PALETTE = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, BLACK, GREY)

#: One colour per kind of model, method and uncertainty, in every figure.
COLORS = {
    "data": BLACK,
    "reference": BLACK,
    "white box": BLUE,
    "black box": VERMILION,
    "hybrid": GREEN,
    "pem": VERMILION,
    "auto": BLUE,
    "qmc": PURPLE,
    "monte carlo": GREY,
    "aleatoric": SKY,
    "epistemic": ORANGE,
    "network": PURPLE,
}

STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.linewidth": 0.6,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 8,
    "figure.constrained_layout.use": True,
    "figure.dpi": 110,
    "figure.figsize": (COLUMN, 2.6),
    "figure.titlesize": 9,
    "font.size": 8,
    "image.cmap": "cividis",
    "legend.fontsize": 7,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "xtick.labelsize": 7,
    "xtick.major.width": 0.6,
    "ytick.labelsize": 7,
    "ytick.major.width": 0.6,
}
#: Journals ask for 300 dpi and TrueType (Type 42) fonts, and refuse matplotlib's Type 3.
_FOR_PRINT: dict[Any, Any] = {"savefig.dpi": 300, "pdf.fonttype": 42}
#: Without this, matplotlib would place a draft's panels anew for each file.
_FOR_DRAFTS: dict[Any, Any] = {"figure.constrained_layout.use": False}


def use_style() -> None:
    """Apply the style sheet to every later figure."""
    mpl.rcParams.update(STYLE)


def save(figure: Figure, stem: str | Path, *, draft: bool = False) -> list[Path]:
    """Write a PDF and a PNG (300 dpi). The same figure gives the same bytes.

    Parameters
    ----------
    figure
        The figure, drawn at its final size.
    stem
        The files' path without a suffix. Missing folders are made.
    draft
        Whether to save time in place of print quality. The files then have the screen's resolution
        and matplotlib's default fonts, and the figure's layout is computed once and then fixed.
    """
    pdf, png = Path(f"{stem}.pdf"), Path(f"{stem}.png")
    pdf.parent.mkdir(parents=True, exist_ok=True)
    with mpl.rc_context(_FOR_DRAFTS if draft else _FOR_PRINT):
        if draft and (engine := figure.get_layout_engine()):
            engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(pdf, metadata={"CreationDate": None})
        figure.savefig(png)
    return [pdf, png]


def plain(name: object) -> str:
    """Return a user's name so that matplotlib shows it as typed, in a legend too.

    Parameters
    ----------
    name
        A column's label, which may hold a dollar sign or start with an underscore.
    """
    text = str(name).replace("$", r"\$")
    # A legend drops labels that start with an underscore.
    return f" {text}" if text.startswith("_") else text


def label_panels(axes: Iterable[Axes]) -> None:
    """Letter the panels (a), (b), ...

    Parameters
    ----------
    axes
        The panels, in the order of their letters.
    """
    for letter, ax in zip(ascii_lowercase, axes, strict=False):
        ax.set_title(f"({letter})", loc="left", fontweight="bold")


def mark_simulated(figure: Figure, text: str = "Simulated data") -> None:
    """Say below the panels that the figure's data were not measured.

    Parameters
    ----------
    figure
        The figure to mark.
    text
        The words in its lower right corner.
    """
    figure.supxlabel(text, x=0.995, ha="right", fontsize=7, style="italic", color="0.3")


def canvas(ax: Axes, width: float, height: float) -> Axes:
    """Make a blank drawing area for a schematic, with equal units on both axes.

    Parameters
    ----------
    ax
        The panel to use.
    width
        The area's extent to the right of the origin, in those units.
    height
        Its extent above the origin.
    """
    ax.set(xlim=(0, width), ylim=(0, height), aspect="equal")
    ax.set_axis_off()
    return ax


def box(ax: Axes, centre: Point, size: Point, text: str, color: str = GREY) -> Axes:
    """Draw a labelled block of a schematic.

    Parameters
    ----------
    ax
        The `canvas` to draw on.
    centre
        The block's (x, y), in the canvas's units.
    size
        Its (width, height).
    text
        The label in its middle.
    color
        The colour of its edge, and of its pale fill.
    """
    corner = (centre[0] - size[0] / 2, centre[1] - size[1] / 2)
    ax.add_patch(
        FancyBboxPatch(
            corner,
            *size,
            boxstyle=f"round,pad=0,rounding_size={0.15 * min(size)}",
            facecolor=(color, 0.15),
            edgecolor=color,
            clip_on=False,
        )
    )
    ax.text(*centre, text, ha="center", va="center", fontsize=7)
    return ax


def arrow(ax: Axes, *path: Point, color: str = BLACK) -> Axes:
    """Draw an arrow of a schematic.

    Parameters
    ----------
    ax
        The `canvas` to draw on.
    *path
        Two or more points (x, y), from the tail to the head.
    color
        The colour of the line and the head.
    """
    ax.plot(*zip(*path[:-1], strict=True), color=color, linewidth=0.8, clip_on=False)
    head = {"arrowstyle": "-|>", "color": color, "linewidth": 0.8, "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", path[-1], path[-2], arrowprops=head, annotation_clip=False)
    return ax
