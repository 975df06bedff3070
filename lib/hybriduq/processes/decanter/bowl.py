"""The laws that the steady and the dynamic model share: settling, consolidation and transport.

All in SI units. A *load* is the volume of solids in the sediment per length of bowl (m²), and a
*section* the area of a cut across the axis (m²).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import boxcox1p, inv_boxcox1p

from hybriduq.processes.decanter.description import Machine, Material
from hybriduq.processes.decanter.limits import Array, Value
from hybriduq.processes.decanter.operation import LITRES_PER_HOUR


@dataclass(frozen=True)
class Bowl:
    """A batch of running decanters. Each field has shape ``(runs,)`` unless it says otherwise."""

    flow: Array  # of the feed, m³/s
    feed: Array  # solids volume fraction
    step: Array  # length of a compartment, m
    bore: Array  # section of the bowl
    pool: Array  # section of the pool
    full: Array  # largest section of the sediment
    conveying: Array  # axial speed of the sediment, m/s
    cone_conveying: Array
    cone_length: Array
    max_packing: Array
    hindrance_exponent: Array
    gel_point: Array
    stress: Array  # stress at the wall per load, in units of the yield stress, 1/m²
    packed_load: Array  # the load that compresses the sediment at the wall to max_packing
    power: Array  # 1 - 1/yield_exponent
    rates: Array  # (classes, runs): settling speed per radius in clear liquid, 1/s
    fractions: Array  # (classes, runs): the feed's size distribution

    @classmethod
    def build(
        cls,
        machine: Machine,
        material: Material,
        point: Mapping[str, Value],
        compartments: int,
        shape: tuple[int, ...],
    ) -> Self:
        """Derive the coefficients of a batch of ``shape``, flattened."""
        buoyant = (material.solid_density - material.liquid_density) * (
            point["speed"] * np.pi / 30
        ) ** 2
        stokes = material.settling_factor * buoyant / (18 * material.viscosity)
        bore = np.pi * machine.bowl_radius**2
        pool = bore - np.pi * (machine.bowl_radius - point["pool_depth"]) ** 2
        conveying = machine.transport_efficiency * machine.pitch * point["differential_speed"] / 60
        # dp = Δρ φ ω² r dr and d(load) = 2π r φ dr, so the stress does not depend on the radius.
        stress = buoyant / (2 * np.pi * material.yield_stress)
        log_packed = material.yield_exponent * np.log(material.max_packing / material.gel_point)
        per_run = {
            "flow": point["flow"] / LITRES_PER_HOUR,
            "feed": material.volume_fraction(point["feed_solids"]),
            "step": machine.length / compartments,
            "bore": bore,
            "pool": pool,
            "full": machine.max_fill * pool,
            "conveying": conveying,
            "cone_conveying": machine.cone_efficiency * conveying,
            "cone_length": machine.cone_length,
            "max_packing": material.max_packing,
            "hindrance_exponent": material.hindrance_exponent,
            "gel_point": material.gel_point,
            "stress": stress,
            "packed_load": np.expm1(np.minimum(log_packed, 200)) / stress,
            "power": 1 - 1 / material.yield_exponent,
        }
        classes = material.sizes.fractions.size
        per_class = {
            "rates": np.expand_dims(stokes, -1) * material.sizes.sizes**2,
            "fractions": material.sizes.fractions,
        }
        return cls(
            **{name: np.broadcast_to(value, shape).ravel() for name, value in per_run.items()},
            **{
                name: np.broadcast_to(value, (*shape, classes)).reshape(-1, classes).T
                for name, value in per_class.items()
            },
        )

    def take(self, runs: Any) -> Self:
        """Return the runs at these indices."""
        taken = {name: np.ascontiguousarray(value[..., runs]) for name, value in vars(self).items()}
        return type(self)(**taken)

    def section(self, load: Array) -> Array:
        """Return the section of a sediment in equilibrium: the integral of d(load)/φ."""
        yielding = np.minimum(load, self.packed_load)
        compressible = boxcox1p(self.stress * yielding, self.power) / (self.stress * self.gel_point)
        return compressible + (load - yielding) / self.max_packing

    def capacity(self) -> Array:
        """Return the most solids that the screw can carry, in m³/s."""
        yielding = np.minimum(self.full, self.section(self.packed_load))
        load = inv_boxcox1p(yielding * self.stress * self.gel_point, self.power) / self.stress
        load = np.minimum(load, self.packed_load) + (self.full - yielding) * self.max_packing
        return self.conveying * load

    def packing(self, load: Array) -> Array:
        """Return the sediment's mean solids volume fraction, which starts from the gel point."""
        load = np.maximum(load, 1e-100)
        return load / self.section(load)

    def grade_efficiency(self, sediment: Array, flow: Array, solids: Array) -> Array:
        """Return the share of each class that settles in a compartment, ``(classes, ...)``.

        The suspension enters evenly mixed, at ``flow`` and volume fraction ``solids``, above a
        ``sediment`` of this section. A particle moves as dr/dt = k H r, and is caught if it
        reaches the sediment within the residence time.
        """
        free = self.pool - sediment
        hindrance = np.maximum(1 - solids / self.max_packing, 0) ** self.hindrance_exponent
        caught = np.expm1(self.rates * (-2 * hindrance * free * self.step / flow))
        caught *= (sediment - self.bore) / free
        return np.minimum(caught, 1, out=caught)
