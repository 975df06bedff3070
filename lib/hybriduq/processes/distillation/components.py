"""Pure-component properties, with coefficients from the ``chemicals`` package.

That package evaluates one temperature at a time, so its correlations are written here for arrays.
Each function takes T in K, of any shape, and adds a last axis for the four components.
"""

import numpy as np
from chemicals import heat_capacity, phase_change, reaction, vapor_pressure, volume
from chemicals.elements import molecular_weight
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

COMPONENTS = ("AcOH", "EtOH", "EtOAc", "H2O")
ACID, ETHANOL, ESTER, WATER = range(4)
CAS = ["64-19-7", "64-17-5", "141-78-6", "7732-18-5"]

ELEMENTS = ("C", "H", "O")
#: Atoms of each element (columns) in each component (rows).
ATOMS = np.array([[2, 4, 2], [2, 6, 1], [4, 8, 2], [0, 2, 1]])
#: kg/kmol.
MOLAR_MASS = np.array([molecular_weight(dict(zip(ELEMENTS, n, strict=True))) for n in ATOMS])

#: Enthalpies count from the pure liquids at this temperature, in K.
T_REFERENCE = 298.15
#: Of the liquids at ``T_REFERENCE``, in kJ/mol.
FORMATION_ENTHALPY = np.array([reaction.Hfl(cas) for cas in CAS]) / 1e3

_PRESSURE = vapor_pressure.Psat_data_Perrys2_8.loc[CAS, "C1":"C5"].to_numpy(float).T
_LATENT = phase_change.phase_change_data_Perrys2_150.loc[CAS, "Tc":"C4"].to_numpy(float).T
_HEAT_CAPACITY = heat_capacity.Cp_data_Perry_Table_153_100.loc[CAS, "A":"E"].to_numpy(float).T
_DENSITY = volume.rho_data_VDI_PPDS_2.loc[CAS, "Tc":"D"].to_numpy(float).T


def _per_component(T: ArrayLike) -> Array:
    return np.asarray(T, dtype=float)[..., None]


def vapour_pressure(T: ArrayLike) -> Array:
    """Vapour pressures in bar: Perry's Handbook, 8th edition, Table 2-8 (DIPPR equation 101)."""
    t = _per_component(T)
    a, b, c, d, e = _PRESSURE
    log_t = np.log(t)
    return np.exp(a + b / t + c * log_t + d * np.exp(e * log_t)) / 1e5


def heat_of_vaporisation(T: ArrayLike) -> Array:
    """Heats of vaporisation in kJ/mol: Perry's Table 2-150 (DIPPR equation 106).

    The acid's is to its saturated vapour, which is largely dimers.
    """
    critical, a, b, c, d = _LATENT
    reduced = _per_component(T) / critical
    return a * (1 - reduced) ** (b + reduced * (c + reduced * d)) / 1e3


def liquid_enthalpy(T: ArrayLike) -> Array:
    """Sensible heats in kJ/mol: the integral of Perry's Table 2-153 from ``T_REFERENCE``."""
    powers = np.cumprod(np.repeat(_per_component(T), 5, axis=-1), axis=-1)
    n = np.arange(1, 6)
    return (powers - T_REFERENCE**n) @ (_HEAT_CAPACITY / n[:, None] / 1e6)


def molar_volume(T: ArrayLike) -> Array:
    """Liquid volumes in cm³/mol: the PPDS density equation of the VDI Heat Atlas."""
    critical, critical_density, a, b, c, d = _DENSITY
    log_t = np.log(1 - _per_component(T) / critical)
    t = np.exp(log_t / 3)
    density = critical_density + a * np.exp(0.35 * log_t) + t * t * (b + t * (c + t * d))
    return 1e3 * MOLAR_MASS / density


def mass_fractions(moles: ArrayLike) -> Array:
    """Convert mole fractions or molar flows, shape (..., 4), to mass fractions."""
    mass = np.asarray(moles, dtype=float) * MOLAR_MASS
    return mass / mass.sum(axis=-1, keepdims=True)
