"""Importance sampling of the rows of a pick-freeze design.

If a trip of probability p holds most of the variance, only the rows with a tripped run tell
anything, and a plain sample needs rows in proportion to 1 / p. So each row has one of its blocks,
picked at random, drawn from a density q that visits the trip often, in place of the standard normal
density φ. The row is then more likely than usual by the factor

    mean over its blocks of q(z) / φ(z),

and counts with the inverse of that as its weight. Every estimate stays unbiased, whatever q is.
"""

from dataclasses import dataclass

import numpy as np

from hybriduq.uncertainty._sampling.blocks import Blocks
from hybriduq.uncertainty.importance import Mixture, fit_resampled
from hybriduq.uncertainty.space import Array

#: The share of q that is φ itself, so that no weight exceeds its inverse.
PLAIN_SHARE = 1 / 3
#: The most points that the fit of q counts. That keeps its components few.
COUNTED_POINTS = 128


@dataclass(frozen=True)
class ImportanceDensity:
    """The density q of the scores z."""

    mixture: Mixture

    @classmethod
    def fit(cls, z: Array, squares: Array, rng: np.random.Generator) -> "ImportanceDensity":
        """Fit q to plain points ``z`` (n, d), whose outputs lie √``squares`` SDs from the mean.

        A variance is best estimated from φ |squares - 1|. The plain share covers the part of that
        near the mean, so the rest of q follows the part further out.
        """
        importance = np.maximum(squares - 1, np.finfo(float).eps)
        fitted = fit_resampled(z, importance, rng, COUNTED_POINTS)
        plain = Mixture.centred(z.shape[1])
        return cls(Mixture.join([(PLAIN_SHARE, plain), (1 - PLAIN_SHARE, fitted)]))

    def likely_weights(self, z: Array) -> Array:
        """Return about the weight (n,) of a row that has a run at ``z``.

        Half of a row's blocks are much like that run. The others are like its opposite, which is
        usually plain.
        """
        return 2 / (self.mixture.over_normal(z) + PLAIN_SHARE)

    def move(self, blocks: Blocks, a: Array, b: Array, picker: Array) -> tuple[Array, Array, Array]:
        """Turn plain coordinates A and B (n, d + k) into draws from q, with their weights (n,).

        ``picker`` (n,) holds a uniform number that picks each row's component of q, and its block.
        """
        d = blocks.space.d
        picked_block = self._picked_block(picker, blocks.width)
        a, b = a.copy(), b.copy()
        for block in range(blocks.width):
            rows = np.flatnonzero(picked_block == block)
            run = blocks.coordinates(a[rows], b[rows], block)
            opposite = blocks.coordinates(b[rows], a[rows], block)
            run[:, :d] = self.mixture.from_normal(run[:, :d], picker[rows])
            # The exchange that made the run and its opposite from A and B also undoes itself.
            a[rows] = blocks.coordinates(run, opposite, block)
            b[rows] = blocks.coordinates(opposite, run, block)
        return a, b, self._row_weights(blocks, a, b)

    def _picked_block(self, picker: Array, n_blocks: int) -> Array:
        """Return each row's block (n,). The blocks share each component's range of ``picker``."""
        pair_shares = np.repeat(self.mixture.shares / n_blocks, n_blocks)
        pair = np.searchsorted(np.cumsum(pair_shares)[:-1], picker)
        return pair % n_blocks

    def _row_weights(self, blocks: Blocks, a: Array, b: Array) -> Array:
        """Return 1 / (mean over the blocks of q(z) / φ(z)) for each row (n,)."""
        d = blocks.space.d
        scores = (blocks.coordinates(a, b, block)[:, :d] for block in range(blocks.width))
        ratios = [self.mixture.over_normal(z) for z in scores]
        return 1 / np.mean(ratios, axis=0)
