"""A simulated plant that stands in for the decanter paper's 62 unpublished measurements.

It has the white box's machine, material and sediment laws. Its pool is resolved in the radius as
well, with physics that the white box lacks:

- **Flow layer.** The feed is denser than the pool, and runs along the sediment under nearly still
  liquid. The layer is thicker and slower in a deeper pool.
- **Mixing.** Eddies from that flow and from the screw diffuse particles against their settling.
- **Resuspension.** Shear on the sediment throws back arriving particles, fine ones most.
- **Drainage.** On the dry beach, capillary suction compresses the cake for as long as it is there.

The constants are assumed orders of magnitude, fitted to nothing. Overload is not modelled.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import solve_banded
from scipy.stats import qmc

from hybriduq.processes.decanter import INPUTS, OUTPUTS, Decanter
from hybriduq.processes.decanter.bowl import Bowl
from hybriduq.processes.decanter.limits import Array
from hybriduq.processes.decanter.operation import gather

LAYER = 0.25  # the flow's speed falls by e over this share of the free depth
FRICTION = 0.005  # shear stress over density times speed squared
EDDY = 0.067  # eddy diffusivity over friction speed times length
SCREW_EDDY = 0.01  # size of the screw's eddies, m
SHIELDS = 0.2  # shear stress over submerged weight at which half the arrivals are thrown back
CONSOLIDATION = 5e-6  # coefficient of consolidation, m²/s
RINGS = 16  # radial cells

#: The paper's Table 1, in the units of `INPUTS`.
RANGES = {
    "speed": (1000, 3000),
    "differential_speed": (15, 36),
    "flow": (500, 3000),
    "feed_solids": (20, 30),
    "pool_depth": (0.054, 0.094),
}


def standin(points: Any, decanter: Decanter | None = None) -> Array:
    """Return the simulated plant's centrate and cake in wt%, without noise: shape ``(n, 2)``."""
    decanter = decanter or Decanter()
    point, material = gather(points, {}), decanter.material
    recovery = decanter.steady_state(point).recovery
    bowl = Bowl.build(decanter.machine, material, point, decanter.compartments, recovery.shape)
    fed = bowl.flow * bowl.feed
    for _ in range(100):
        cake = _drained_cake(decanter, point, bowl, recovery * fed)
        centrate_flow = bowl.flow - recovery * fed / cake
        previous, recovery = recovery, 1 - _passing(decanter, point, bowl, recovery, centrate_flow)
        if np.abs(recovery - previous).max() < 1e-7:
            break
    else:
        raise RuntimeError("The stand-in found no steady state.")
    if np.any(recovery * fed > bowl.capacity()):
        raise ValueError("The stand-in does not model overload. Raise differential_speed.")
    centrate = (1 - recovery) * fed / centrate_flow
    return np.column_stack([material.weight_percent(centrate), material.weight_percent(cake)])


def _passing(
    decanter: Decanter, point: dict[str, Any], bowl: Bowl, recovery: Array, centrate_flow: Array
) -> Array:
    """March from the feed to the weir, and return the share of the solids that gets there."""
    machine, material = decanter.machine, decanter.material
    omega, surface = point["speed"] * np.pi / 30, machine.bowl_radius - point["pool_depth"]
    screw = 2 * np.pi * machine.bowl_radius * point["differential_speed"] / 60
    buoyant = material.solid_density - material.liquid_density
    faces = np.linspace(0, 1, RINGS + 1)[:, None]  # from the surface to the sediment
    profile = np.exp(faces / LAYER) / np.expm1(1 / LAYER)
    share = np.diff(profile, axis=0)  # of the flow, in each ring
    fed, suspended = bowl.flow * bowl.feed, np.ones_like(recovery)
    carried = bowl.fractions[:, None] * share
    for _ in range(decanter.compartments):
        sediment = bowl.section(np.maximum(suspended - 1 + recovery, 0) * fed / bowl.conveying)
        flow = centrate_flow + bowl.conveying * sediment
        phi = suspended * fed / flow
        depth = np.sqrt((bowl.bore - sediment) / np.pi) - surface
        radius = surface + faces * depth

        layer = LAYER * depth
        speed = flow / machine.pitch / layer * profile
        eddies = EDDY * np.sqrt(FRICTION) * (speed * layer + screw * SCREW_EDDY)

        shear = FRICTION * (material.liquid_density + buoyant * phi) * (speed[-1] + screw) ** 2
        weight = buoyant * omega**2 * radius[-1] * np.atleast_2d(material.sizes.sizes).T
        sticks = 1 / (1 + (shear / (SHIELDS * weight)) ** 2)

        # Flows through the outer face of each ring per concentration: (classes, rings, runs).
        area = 2 * np.pi * radius[1:] * bowl.step
        hindrance = (1 - phi / bowl.max_packing) ** bowl.hindrance_exponent
        settling = bowl.rates[:, None] * (hindrance * radius[1:] * area)
        settling[:, -1] *= sticks
        mixing = eddies[1:] * area * RINGS / depth
        mixing[-1] = 0
        carried = flow * share * _exchange(carried, flow * share, settling, mixing)
        suspended = carried.sum(axis=(0, 1))
    return suspended


def _exchange(inflow: Array, flow: Array, settling: Array, mixing: Array) -> Array:
    """Solve the rings' balances of every class and run, as one tridiagonal system."""
    inward = np.roll(mixing, 1, axis=0)
    outward = settling + mixing
    bands = np.stack(np.broadcast_arrays(-inward, flow + outward + inward, -outward))
    bands[2, :, -1] = 0  # what leaves the last ring joins the sediment
    classes, rings, runs = inflow.shape
    flat = solve_banded((1, 1), bands.swapaxes(2, 3).reshape(3, -1), inflow.swapaxes(1, 2).ravel())
    return flat.reshape(classes, runs, rings).swapaxes(1, 2)


def _drained_cake(decanter: Decanter, point: dict[str, Any], bowl: Bowl, solids: Array) -> Array:
    """Return the cake's volume fraction after the first mode of consolidation on the beach."""
    machine, material = decanter.machine, decanter.material
    surface, exit_radius = machine.bowl_radius - point["pool_depth"], machine.discharge_radius
    load = solids / bowl.cone_conveying
    wet = bowl.packing(load)
    omega = point["speed"] * np.pi / 30
    suction = material.liquid_density * omega**2 * (surface**2 - exit_radius**2) / 2
    stress = (wet / bowl.gel_point) ** material.yield_exponent + suction / material.yield_stress
    drained = bowl.gel_point * stress ** (1 / material.yield_exponent)
    time = (surface - exit_radius) / np.tan(np.radians(machine.cone_angle)) / bowl.cone_conveying
    thickness = load / wet / (np.pi * (surface + exit_radius))
    return drained - (drained - wet) * np.exp(-CONSOLIDATION * time * (np.pi / 2 / thickness) ** 2)


def plan(rng: np.random.Generator) -> pd.DataFrame:
    """Return 62 operating points: the paper's four sweeps and 40 spread over its Table 1."""
    fixed = {"differential_speed": 25, "feed_solids": 30}
    speeds = {"series": "speed", "speed": np.arange(1000, 3001, 400), "flow": 2000}
    sweeps = [pd.DataFrame(speeds | fixed | {"pool_depth": depth}) for depth in (0.054, 0.064)]
    for depth, lowest in ((0.064, 500), (0.094, 600)):
        flows = {"series": "flow", "speed": 2950, "flow": [lowest, 1000, 1500, 2000, 2600]}
        sweeps.append(pd.DataFrame(flows | fixed | {"pool_depth": depth}))
    unit = qmc.LatinHypercube(len(RANGES), scramble=False, optimization="random-cd", rng=rng)
    levels = (unit.random(40) * 40 - 0.5) / 39  # stretched to reach both ends of each range
    spread = pd.DataFrame(qmc.scale(levels.clip(0, 1), *np.transpose(list(RANGES.values()))))
    spread = spread.set_axis(INPUTS, axis=1).round(
        dict(zip(INPUTS, (-1, 0, -1, 1, 3), strict=True))
    )
    table = pd.concat([*sweeps, spread.assign(series="spread")], ignore_index=True)
    return table[["series", *INPUTS]]


def measure(truth: Array, rng: np.random.Generator) -> Array:
    """Add sampling error. At most, its SD is about a third of the paper's trust interval."""
    sd = np.column_stack([0.03 + 0.01 * truth[:, 0], np.full(len(truth), 0.7)])
    return np.round(rng.normal(truth, sd), 2).clip(0) + 0.0  # no negative zero in the file


def experiments(seed: int = 0) -> pd.DataFrame:
    """Return the table in ``data/decanter_simulated.csv``."""
    rng = np.random.default_rng(seed)
    table = plan(rng)
    table[OUTPUTS] = measure(standin(table), rng)
    return table.assign(origin="simulated")
