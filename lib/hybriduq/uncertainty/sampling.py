"""The sampling estimate: one pick-freeze design over the box, and one at each promising θ.

The designs race. Rows go to those whose error could still move a result, so a θ that cannot hold
an extreme drops out early.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from .anova import BAND, Estimate, Known, criteria, measures, shares
from .box import cover, scan_points
from .expansion import Expansion
from .pickfreeze import Design, Layout, Sampler, Sequences, margin
from .runs import Runner
from .space import Array, Space
from .surrogate import Surrogate

REPLICATES = 16
#: The rows of each sequence that a design needs before its spread is trusted.
FIRST_ROWS = 16
#: The fewest and the most θ that the surrogate may propose.
FEWEST, MOST = 4, 192


def _row(space: Space) -> int:
    """Return the runs that one row of one sequence takes in the smallest analysis."""
    return Layout(space, True).width + bool(space.k) * (6 + FEWEST * Layout(space, False).width)


def least_runs(space: Space) -> int:
    """Return the runs below which sampling tells little."""
    return REPLICATES * FIRST_ROWS // 2 * _row(space)


def check_budget(space: Space, runs: int) -> None:
    """Refuse a budget that cannot pay for four sequences."""
    if runs < (least := max(4 * _row(space) * (1 + bool(space.k)), 40 * bool(space.k))):
        raise ValueError(f"max_runs is too few to sample these inputs: give at least {least + 2}.")


def sample(
    space: Space,
    runner: Runner,
    tol: float,
    budget: int,
    rng: np.random.Generator,
    guide: Surrogate | None,
    control: bool,
) -> Estimate:
    """Sample until the error meets ``tol``. ``control`` makes the guide a control variate."""
    race = _Race(space, runner, budget, rng, guide, control)
    doubt = 0.0
    if space.k and guide is not None:
        doubt = race.enter_proposals(guide, tol)
        race.run(2 * tol, race.spare // 3)
        doubt += race.refine(guide, tol)
    error = race.run(max(tol - doubt, tol / 2), race.spare) + doubt
    whole, places = race.whole, race.places or [race.whole]
    if tol == 0 and race.spare:  # too few for another row, but they sharpen the quantiles
        z = rng.standard_normal((race.spare, space.d))
        theta = np.zeros(0) if places[0].theta is None else places[0].theta
        places[0].kept.append(runner(space.physical(z, theta)))

    parts = whole.jackknife()[:, 0]
    if space.k:
        split, rows = race.overall[1].jackknife()[:, 0], [0, 1, 2 + 2 * space.d, 3 + 2 * space.d]
        parts *= split[1] / parts[1].clip(1e-300)
        parts[rows] = split[rows]
    tables = np.array([shares(p.jackknife()[:, 0], space.d, 1e-12 * parts[1]) for p in places])
    if space.k:
        levels = race.values()[0][:, [0, 1, -2, -1]]
        places = [places[i] for i in cover(levels, tol / 2, len(places))[0]]
    return Estimate(
        parts=parts,
        second=whole.second,
        box=Known(
            np.stack([np.fmin.reduce(tables), np.fmax.reduce(tables)]),
            guide.extremes.narrowing if guide and space.k else np.zeros((0, parts.shape[1])),
        ),
        constant=race.sampler.constant,
        error=error,
        scenarios=partial(list, [np.concatenate(place.kept) for place in places]),
    )


def _tame(expansion: Expansion) -> Expansion:
    """Make a control variate: cheap, and with no variance far out where no sample would see it."""
    unbounded = [i for i, basis in expansion.bases.each.items() if not basis.bounded]
    wild = expansion.terms[:, unbounded].sum(axis=1) > 4
    return replace(expansion, coefficients=expansion.coefficients * ~wild[:, None]).pruned(
        1e-6, 200
    )


class _Race:
    def __init__(
        self,
        space: Space,
        runner: Runner,
        budget: int,
        rng: np.random.Generator,
        guide: Surrogate | None,
        control: bool,
    ) -> None:
        self.space, self.runner, self.budget = space, runner, budget
        self.control = None
        if control and guide is not None:
            self.control = _tame(guide.physical)
        replicates = int(np.clip(self.spare // (2 * _row(space)), 4, REPLICATES))
        self.sampler = Sampler(runner, Sequences(space, replicates, rng), self.control)
        self.inner = Layout(space, False)
        if guide is not None:
            self.sampler.constant = guide.constant
        # The variance split needs few runs a row, so with a box it has a design of its own.
        layouts = [Layout(space, True, indices) for indices in (True, False)[: 1 + bool(space.k)]]
        self.overall = [Design(x, None, self.control and self.control.parts()) for x in layouts]
        self.whole = self.overall[0]
        self.places: list[Design] = []
        share = self.spare // (6 if space.k else 1)
        rows = [int(np.clip(share // self.sampler.cost(x), 1, FIRST_ROWS)) for x in layouts]
        self.sampler.grow(list(zip(self.overall, rows, strict=True)))
        if self.control is not None and not self.whole.controlled().any():
            self.control = None
            for design in self.overall:
                design.exact = None

    @property
    def spare(self) -> int:
        return self.budget - self.runner.n_runs - self.runner.overhead

    def enter_proposals(self, guide: Surrogate, tol: float) -> float:
        """Start designs where the guide puts the extremes; return how far those left out reach."""
        search = guide.extremes.search
        found = np.unique(guide.extremes.theta.reshape(-1, self.space.k), axis=0)
        cost = self.sampler.cost(self.inner)
        room = int(
            np.clip(self.spare // (6 * cost * (1 if cost == 1 else FIRST_ROWS)), FEWEST, MOST)
        )
        picks, missed = cover(search.criteria(found), max(tol / 8, 1e-4), room)
        blind = scan_points(self.space.k, 128 if cost == 1 else 8)[: room - len(picks)]
        theta = np.unique(np.concatenate([found[picks], blind]), axis=0)
        rows = int(np.clip(self.spare // (6 * cost * len(theta)), 1, FIRST_ROWS))
        self.places = self._start(theta, rows)
        return missed

    def run(self, tol: float, runs: int) -> float:
        """Add rows where they are needed, using at most ``runs``, and return the error."""
        floor = self.spare - runs
        while True:
            designs, errors = [*self.overall, *self.places], self._errors()
            costs = np.array([self.sampler.cost(design.layout) for design in designs])
            # If the runs end early, the headline figures should have had most of them.
            urgency = errors * (errors > tol) * (costs > 1)
            urgency[: len(self.overall)] *= [3, 9][: len(self.overall)]
            needy = urgency > urgency.max() / 2
            needy[0] |= tol == 0 and not needy.any()
            rows = np.array([design.rows for design in designs]) * needy
            if (wanted := rows @ costs) > self.spare - floor:
                rows = rows * (self.spare - floor) // wanted
                rows[0] += tol == 0 and not rows.any() and (self.spare - floor) // costs[0]
            if not rows.any():
                return float(errors.max())
            self.sampler.grow([(x, n) for x, n in zip(designs, rows, strict=True) if n])

    def refine(self, guide: Surrogate, tol: float) -> float:
        """Search around the extremes that the guide gets wrong; return the doubt that remains.

        Neighbours are compared on the same rows, so that most of the sampling error cancels.
        """
        cost, slack = self.sampler.cost(self.inner), max(tol / 4, 1e-3)
        theta = np.array([place.theta for place in self.places])
        values, margins = self.values()
        guessed = self._criteria(guide.physical.given(theta))
        wrong = np.abs(values - np.moveaxis(guessed, 1, 0)) - margins
        wrong = np.nan_to_num(np.fmax.reduce(wrong)[:-2])
        doubt = float(wrong.max(initial=0))
        if doubt <= 2 * slack and cost > 1:
            return doubt / 4
        pursued = (wrong > 2 * slack) | (cost == 1)
        for step in 0.25 / 1.5 ** np.arange(14) if cost == 1 else 0.125 / 2.5 ** np.arange(4):
            values = self.values()[0][:, :-2][:, pursued]
            leaders = cover(values, slack, 24)[0]
            moves = (
                step * np.r_[[np.zeros(self.space.k)], np.eye(self.space.k), -np.eye(self.space.k)]
            )
            around = np.clip(
                np.array([self.places[j].theta for j in leaders])[:, None] + moves, 0, 1
            )
            theta, where = np.unique(around.reshape(-1, self.space.k), axis=0, return_inverse=True)
            wanted = max(self.places[j].rows for j in leaders) // 4 or 1
            if not (rows := min(wanted, self.spare // (6 * cost * len(theta)))):
                break
            tried = self._start(theta, rows)
            seen = np.array([self._criteria(x.jackknife())[:-2] for x in tried]).swapaxes(2, 3)
            seen = seen[:, pursued][where.reshape(around.shape[:2])]
            change = np.moveaxis(seen - seen[:, :1], -1, 0)  # (1 + replicates, leader, move, goal)
            noise = margin(change[None])[0] / 2
            reached, winners, doubt = values[leaders][:, None] + change[0], set(), 0.0
            for sign in (1, -1):
                gain = sign * reached - noise - np.fmax.reduce(sign * values)
                gain = np.nan_to_num(gain).reshape(len(where), -1)
                winners |= set(where[gain.argmax(axis=0)[gain.max(axis=0) > slack / 4]])
                doubt = max(doubt, gain.max() / 2)
            self.places += [tried[j] for j in sorted(winners)]
            self.run(2 * tol, self.spare // 6)
        return doubt

    def values(self) -> tuple[Array, Array]:
        """Return the criteria at each θ and their error bounds, both (n, rows, m)."""
        parts = self.whole.jackknife()
        self._variance = np.where(self.sampler.constant, np.nan, parts[1, 0].clip(1e-300))
        tables = (self._criteria(place.jackknife()) for place in self.places)
        values, margins = map(np.array, zip(*((x[:, 0], margin(x)) for x in tables), strict=True))
        margins = np.where(np.isnan(margins), 1, margins)  # defined in only some sequences
        margins += np.array([self._unseen(place) for place in self.places])[:, None, None]
        margins[:, -2:] /= 3  # the band's edges only steer rows to where quantiles need them
        return values, margins

    def _criteria(self, parts: Array) -> Array:
        return criteria(parts, self._variance, 1e-12 * self._variance, (-BAND, BAND))

    def _unseen(self, design: Design) -> float:
        """Return an allowance for what so few rows may have missed altogether."""
        return (design.layout.width > 1) * 2 / (design.rows * self.sampler.sequences.replicates)

    def _errors(self) -> Array:
        """Return how far each design could still move a result."""
        errors = []
        for design in self.overall:
            parts = design.jackknife()[..., ~self.sampler.constant]
            spread = margin(measures(parts, self.space.d, parts[1, 0].clip(1e-300)))
            errors.append(np.nan_to_num(spread, nan=1).max(initial=0) + self._unseen(design))
        if not self.places:
            return np.array(errors)
        values, margins = self.values()
        reach = [side + margins - np.fmax.reduce(side) for side in (values, -values)]
        return np.r_[errors, np.nan_to_num(reach).max(axis=(0, 2, 3))]

    def _start(self, theta: Array, rows: int) -> list[Design]:
        exact = self.control.given(theta) if self.control else None
        designs = [
            Design(self.inner, point, None if exact is None else exact[:, j])
            for j, point in enumerate(theta)
        ]
        self.sampler.grow([(design, 1 if self.inner.width == 1 else rows) for design in designs])
        return designs
