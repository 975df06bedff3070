"""Paper 1's four schematics (Figures 1, 2, 3 and 6), drawn from its prose."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle
from numpy.typing import NDArray

from hybriduq import plots
from hybriduq.plots import COLORS, Point, arrow, box

WHITE_BOX, NETWORK = COLORS["white box"], COLORS["black box"]


def architectures() -> Figure:
    """Figure 1: four ways to join a first-principles model and a network."""
    figure, grid = plt.subplots(2, 2, figsize=(plots.PAGE, 3.7))
    serial, parallel, optimiser, ode = (plots.canvas(ax, 10, 4.4) for ax in grid.flat)
    physics, network = ("First-principles\nmodel", WHITE_BOX), ("Neural\nnetwork", NETWORK)
    size = (2.6, 1.2)

    rows = [(3.3, physics, network, "states"), (1.1, network, physics, "rates")]
    for y, first, second, passed in rows:
        box(serial, (2.9, y), size, *first)
        box(serial, (7.1, y), size, *second)
        for start, end in [(1.0, 1.6), (4.2, 5.8), (8.4, 9.0)]:
            arrow(serial, (start, y), (end, y))
        _text(serial, (5, y + 0.3), passed)
        _ends(serial, y)

    for y, block in [(3.3, physics), (1.1, network)]:
        box(parallel, (4.2, y), size, *block)
        arrow(parallel, (1.0, 2.2), (1.9, 2.2), (1.9, y), (2.9, y))
        arrow(parallel, (5.5, y), (7.7, y), (7.7, 2.2 + np.copysign(0.3, y - 2.2)))
    _sum(parallel, (7.7, 2.2))
    arrow(parallel, (8.0, 2.2), (9.0, 2.2))
    _text(parallel, (6.6, 3.6), "prediction")
    _text(parallel, (6.6, 0.8), "mismatch")
    _ends(parallel, 2.2)

    box(optimiser, (5, 3.3), (4.2, 1.2), "Hybrid model or its\nlearned surrogate", COLORS["hybrid"])
    box(optimiser, (5, 1.1), size, "Optimiser or\ncontroller")
    arrow(optimiser, (7.1, 3.3), (8.3, 3.3), (8.3, 1.4), (6.3, 1.4))
    arrow(optimiser, (3.7, 1.4), (1.7, 1.4), (1.7, 3.3), (2.9, 3.3))
    arrow(optimiser, (8.3, 0.8), (6.3, 0.8))
    arrow(optimiser, (3.7, 0.8), (1.7, 0.8))
    _text(optimiser, (9.2, 2.4), "predicted\nCQAs")
    _text(optimiser, (1.0, 2.4), "trial\nCPPs")
    _text(optimiser, (9.0, 0.8), "target")
    _text(optimiser, (1.0, 0.8), "best\nCPPs")

    blocks = [(3.5, "Balances\n$f(x, p)$", WHITE_BOX), (1.5, "Network\nANN$(x)$", NETWORK)]
    for y, text, color in blocks:
        box(ode, (3, y), (2.2, 1.2), text, color)
        arrow(ode, (4.1, y), (5, y), (5, 2.5 + np.copysign(0.3, y - 2.5)))
        arrow(ode, (8.5, 2.5), (8.5, 0.45), (1.0, 0.45), (1.0, y), (1.9, y))
    _sum(ode, (5, 2.5))
    box(ode, (7.3, 2.5), (1.5, 1.2), "ODE\nsolver")
    arrow(ode, (5.3, 2.5), (6.55, 2.5))
    arrow(ode, (8.05, 2.5), (9.1, 2.5))
    _text(ode, (5.9, 2.8), "d$x$/d$t$")
    _text(ode, (9.5, 2.5), "$x(t)$")

    titles = ["Serial", "Parallel", "Optimisation and control", "Neural differential equation"]
    for ax, title in zip(grid.flat, titles, strict=True):
        ax.set_title(title)
    plots.label_panels(grid.flat)
    return figure


def nested_rule(outer: NDArray[np.float64], inner: NDArray[np.float64]) -> Figure:
    """Figure 2: the nested point estimate method, around the (9, 2) points of its two rules."""
    figure, ax = plt.subplots(figsize=(plots.PAGE, 2.9))
    plots.canvas(ax, 18, 7)
    loops = [
        ((0.1, 0.1), (13.9, 6.8), "epistemic", r"Outer loop, epistemic: $2n_\theta^2+1$ points"),
        (
            (3.7, 1.9),
            (10.0, 4.2),
            "aleatoric",
            r"Inner loop, aleatoric: $2n_\xi^2+1$ runs for each θ",
        ),
    ]
    for corner, size, kind, title in loops:
        color = COLORS[kind]
        ax.add_patch(Rectangle(corner, *size, facecolor=(color, 0.07), edgecolor=color))
        ax.text(corner[0] + 0.2, corner[1] + size[1] - 0.4, title, va="center")

    ax.add_patch(Rectangle((0.8, 3.1), 2, 2, facecolor="white", edgecolor=COLORS["epistemic"]))
    ax.plot(*(outer + np.array([1.8, 4.1])).T, "s", color=plots.BLACK, markersize=3)
    _text(ax, (1.8, 2.5), "Means and SDs θ\nin their intervals")
    for radius in (1.0, 0.67, 0.33):
        color = COLORS["aleatoric"]
        ax.add_patch(Circle((5.3, 4.1), radius, facecolor=(color, 0.2), edgecolor=color, lw=0.5))
    ax.plot(*(inner / 3 + np.array([5.3, 4.1])).T, "o", color=plots.BLACK, markersize=3)
    _text(ax, (5.3, 2.5), "Parameters $p$\nfor this θ")

    box(ax, (8.5, 4.1), (2.4, 1.7), "Hybrid model\n$y(p)$", COLORS["hybrid"])
    box(ax, (12.0, 4.1), (2.8, 1.7), "Weighted sums\n$E_\\xi[y]$, $\\sigma_\\xi^2[y]$")
    box(ax, (8.5, 0.95), (6.6, 1.0), "Weighted sums of these moments over θ")
    results = [
        (5.7, "Mean and\nconfidence band"),
        (3.5, "Aleatoric and\nepistemic variance"),
        (1.3, "Sobol indices,\nfrom the same runs"),
    ]
    for y, text in results:
        box(ax, (16.4, y), (3.0, 1.4), text, COLORS["pem"])
        arrow(ax, (11.8, 0.7), (14.35, 0.7), (14.35, y), (14.9, y))
    for start, end in [(2.8, 4.3), (6.3, 7.3), (9.7, 10.6)]:
        arrow(ax, (start, 4.1), (end, 4.1))
    arrow(ax, (12.6, 3.25), (12.6, 1.2), (11.8, 1.2))
    return figure


def furfural_scheme() -> Figure:
    """Figure 3: the three steps from furfural to furfuryl alcohol on the cathode."""
    figure, ax = plt.subplots(figsize=(plots.COLUMN, 2.2))
    plots.canvas(ax, 10, 6.1)
    ax.add_patch(Rectangle((0, 0.1), 10, 0.9, facecolor="0.88", edgecolor="none"))
    ax.plot([0, 10], [1, 1], color=plots.BLACK, linewidth=1)
    _text(ax, (1.1, 0.5), "Cathode")
    molecules = [(1.5, "CHO", "Furfural (FF)"), (7.3, "CH$_2$OH", "Furfuryl alcohol (FA)")]
    for x, group, name in molecules:
        _furan(ax, (x, 4.7), group)
        _text(ax, (x + 0.6, 5.7), name)

    box(ax, (2.0, 1.45), (1.7, 0.8), r"FF$_\mathrm{ads}$", WHITE_BOX)
    box(ax, (4.9, 1.45), (1.7, 0.8), r"2 H$_\mathrm{ads}$", NETWORK)
    _text(ax, (3.45, 1.45), "+")
    arrow(ax, (2.0, 3.7), (2.0, 1.9))
    _text(ax, (0.95, 2.9), "Adsorption\n$r_\\mathrm{ads}$")
    _text(ax, (4.9, 4.05), "2 H$^+$")
    arrow(ax, (4.9, 3.7), (4.9, 1.9))
    _text(ax, (3.85, 2.9), "Volmer step\n$\\theta_\\mathrm{H}(E)$")
    arrow(ax, (4.9, 0.3), (4.9, 1.0))
    _text(ax, (5.5, 0.5), "2 e$^-$")
    arrow(ax, (5.8, 1.45), (7.8, 1.45), (7.8, 3.7))
    _text(ax, (8.8, 2.9), "Surface\nreaction\n$r_\\mathrm{FF}$")
    return figure


def aminophenol_scheme() -> Figure:
    """Figure 6: nitrobenzene's reduction, and the two fates of its intermediate."""
    figure, ax = plt.subplots(figsize=(plots.PAGE, 2.5))
    plots.canvas(ax, 18, 6)
    molecules = [
        ((1.2, 3.2), "NO$_2$", "Nitrobenzene\n(NB)"),
        ((7.4, 3.2), "NHOH", "Phenylhydroxylamine\n(PHA)"),
        ((15.6, 5.1), "NH$_2$", "4-Aminophenol (4AP), wanted"),
        ((15.6, 1.7), "NH$_2$", "Aniline (AN), unwanted"),
    ]
    for (x, y), group, name in molecules:
        corners = _ring(ax, (x, y), np.arange(6) * 60.0, double=(0, 2, 4))
        _substituent(ax, corners[0], (0.4, 0), group)
        ax.text(x + 0.2, y - 0.8, name, ha="center", va="top", fontsize=7)
    _substituent(ax, (15.0, 5.1), (-0.4, 0), "HO")

    steps = [
        ([(3.3, 3.2), (6.4, 3.2)], "+ 4 H$^+$, + 4 e$^-$, − H$_2$O", "cathode, $k_1$", WHITE_BOX),
        ([(9.6, 3.3), (10.2, 3.3), (10.2, 5.1), (13.7, 5.1)], "acid", "bulk, $k_3$", plots.BLACK),
        (
            [(9.6, 3.1), (10.2, 3.1), (10.2, 1.7), (13.7, 1.7)],
            "+ 2 H$^+$, + 2 e$^-$, − H$_2$O",
            "cathode, $k_2$",
            WHITE_BOX,
        ),
    ]
    for path, above, below, color in steps:
        arrow(ax, *path, color=color)
        x, y = np.mean(path[-2:], axis=0)
        _text(ax, (x, y + 0.35), above)
        _text(ax, (x, y - 0.35), below)
    return figure


def _text(ax: Axes, at: Point, text: str) -> None:
    ax.text(*at, text, ha="center", va="center", fontsize=7)


def _ends(ax: Axes, y: float) -> None:
    _text(ax, (0.5, y), "CPPs")
    _text(ax, (9.55, y), "CQAs")


def _sum(ax: Axes, at: Point) -> None:
    ax.add_patch(Circle(at, 0.3, facecolor="white", edgecolor=plots.BLACK, linewidth=0.8))
    ax.plot(*at, "+", color=plots.BLACK, markersize=6, markeredgewidth=0.8)


def _ring(
    ax: Axes, centre: Point, degrees: NDArray[np.float64], double: tuple[int, ...]
) -> list[Point]:
    """Draw a ring with a second line inside each ``double`` bond, and return its corners."""
    angles = np.radians([*degrees, degrees[0]])
    spokes = 0.6 * np.column_stack([np.cos(angles), np.sin(angles)])
    for line in [spokes, *(0.76 * spokes[i : i + 2] for i in double)]:
        ax.plot(*(line + centre).T, color=plots.BLACK, linewidth=0.9)
    return [(x, y) for x, y in spokes[:-1] + centre]


def _substituent(ax: Axes, atom: Point, bond: Point, group: str) -> None:
    x, y = np.add(atom, bond)
    ax.plot([atom[0], x], [atom[1], y], color=plots.BLACK, linewidth=0.9)
    side = "left" if bond[0] > 0 else "right"
    ax.text(x + np.copysign(0.06, bond[0]), y - 0.11, group, ha=side, fontsize=8)


def _furan(ax: Axes, centre: Point, group: str) -> None:
    oxygen, carbon, *_ = _ring(ax, centre, np.arange(5) * 72.0 - 90, double=(1, 3))
    ax.plot(*oxygen, "o", color="white", markersize=9)
    ax.text(*oxygen, "O", ha="center", va="center_baseline", fontsize=8)
    _substituent(ax, carbon, (0.42, -0.14), group)
