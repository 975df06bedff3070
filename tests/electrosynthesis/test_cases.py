"""Paper 1's two cases through the public interface."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hybriduq as hq
from hybriduq.processes import aminophenol, furfural

STATES = list(aminophenol.INITIAL)
TIMES = np.array([0.0, 1.0, 5.0, 10.0])
TABLE_4 = {name: hq.PBox(stats.norm, **box) for name, box in aminophenol.INTERVALS.items()}


def stacked(by_state):
    return np.array([by_state[state] for state in STATES])


def variances(result):
    return np.array([stacked(result.aleatoric_variance), stacked(result.epistemic_variance)])


@pytest.fixture(scope="module")
def sampled_variances():
    """Two runs that share θ and nothing else have the epistemic variance as their covariance."""
    u = stats.qmc.Sobol(24, rng=0).random(2**16).T.reshape(6, 4, -1)
    pair = {}
    for (name, box), own in zip(aminophenol.INTERVALS.items(), u, strict=True):
        loc, scale = np.interp(own[0], (0, 1), box["loc"]), np.interp(own[1], (0, 1), box["scale"])
        pair[name] = loc + scale * special.ndtri(own[2:])
    y = stacked(aminophenol.response(TIMES)(**pair))
    aleatoric = np.mean((y[:, 0] - y[:, 1]) ** 2, axis=1) / 2
    return np.array([aleatoric, y.var(axis=(1, 2)) - aleatoric])


def test_nested_pem_takes_the_papers_runs_and_matches_sampling(sampled_variances):
    result = hq.analyze(aminophenol.response(TIMES), TABLE_4, method="pem")
    assert result.n_runs == 21097
    np.testing.assert_allclose(variances(result), sampled_variances, rtol=0.005, atol=1e-20)


def test_default_method_gets_both_variances_within_a_percent_in_400_runs(sampled_variances):
    result = hq.analyze(aminophenol.response(TIMES), TABLE_4, max_runs=400)
    assert result.n_runs <= 400
    np.testing.assert_allclose(variances(result), sampled_variances, rtol=0.01, atol=1e-20)
    assert np.isnan(result["PHA"].first_order[:, 0]).all()
    assert result["NB"].first_order["NB"][0] == pytest.approx(1, abs=0.01)


def test_hybrid_ode_solves_every_member_of_a_batch_like_the_matrix_exponential():
    rng = np.random.default_rng(0)
    nominal = {**aminophenol.PARAMETERS, **aminophenol.INITIAL}
    runs = {name: nominal[name] * rng.lognormal(0, 0.5, 200) for name in TABLE_4}
    runs["k3"][0] *= 1000  # one fast member must not hide among the slow ones
    model = hq.HybridODE(aminophenol.rhs, aminophenol.INITIAL, aminophenol.PARAMETERS)
    solved, exact = (stacked(m.response(TIMES)(**runs)) for m in (model, aminophenol))
    np.testing.assert_allclose(solved, exact, atol=1e-5)


def test_hybrid_ode_brings_the_stiff_furfural_cell_to_its_steady_yield():
    parameters = {**furfural.PARAMETERS, "theta_H": 0.4}
    model = hq.HybridODE(furfural.rhs, furfural.INITIAL, parameters)
    product = model.predict([30 * parameters["tau"]])["FA"].item()
    assert product / parameters["FF_in"] == pytest.approx(furfural.steady_yield(0.4), rel=1e-4)


def test_neural_ode_learns_the_missing_products():
    times = np.linspace(0, 5, 51)
    truth = pd.DataFrame(aminophenol.response(times)())
    data = truth + np.random.default_rng(0).normal(0, 0.002, truth.shape)
    model = hq.HybridODE(
        aminophenol.known_rhs, aminophenol.INITIAL, aminophenol.PARAMETERS, correct=STATES
    ).fit(data.assign(t=times))
    assert model.n_weights_ == 148
    assert np.sqrt(((model.predict(times)[STATES] - truth) ** 2).mean()).max() < 0.001


def test_serial_hybrid_recovers_a_coverage_from_yields_alone():
    overpotential = np.linspace(1.4, 2.7, 27)
    coverage = 0.85 * special.expit(4 * (overpotential - 1.9))
    noise = np.random.default_rng(0).normal(0, 0.005, 27)
    model = hq.SerialHybrid(
        lambda X, z: furfural.steady_yield(z[:, 0]),
        latent_bounds=(0, 1),
        initial_latent=furfural.sigmoid_coverage,
    ).fit(overpotential[:, None], furfural.steady_yield(coverage) + noise)
    np.testing.assert_allclose(model.latent(overpotential[:, None])[:, 0], coverage, atol=0.025)


def test_quantile_band_of_a_yield_stays_below_one_where_eq_5_does_not():
    def near_full_conversion(k_ads, k_FF, C):
        return furfural.steady_yield(0.6, k_ads=k_ads, k_FF=k_FF)

    table_2 = {name: hq.PBox(stats.norm, **box) for name, box in furfural.INTERVALS.items()}
    pem = hq.analyze(near_full_conversion, table_2, method="pem")
    default = hq.analyze(near_full_conversion, table_2, max_runs=2000)
    assert pem.n_runs == 1387
    assert pem.total_order["C"] == pytest.approx(0, abs=1e-12)
    assert 0.99 < default.interval(0.95)[1] <= 1 < pem.interval(0.95)[1]
