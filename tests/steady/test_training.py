from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import least_squares
from sklearn.linear_model import BayesianRidge

from hybriduq.hybrid.network import Network
from hybriduq.hybrid.problem import Problem
from hybriduq.hybrid.training import adam, levenberg_marquardt

# NIST's BoxBOD, with its certified values and standard errors.
DAYS, DEMAND = np.array([1, 2, 3, 5, 7, 10.0]), np.array([109, 149, 149, 191, 213, 224.0])
CERTIFIED, ERRORS = np.array([213.80940889, 0.54723748542]), [12.354515176, 0.10455993237]


def problem_of(function, start, **options):
    """A problem whose Jacobian comes from complex steps."""

    def linearize(p):
        columns = [function(p + 1e-100j * unit).imag * 1e100 for unit in np.eye(len(p))]
        return function(p), np.transpose(columns)

    return Problem(
        start=np.array(start, float),
        residuals=lambda batch: np.array([function(p) for p in batch]),
        linearize=linearize,
        **{"n_mechanistic": len(start)} | options,
    )


def box_bod(b):
    return b[0] * (1 - np.exp(-b[1] * DAYS)) - DEMAND


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("start", [(1, 1), (100, 0.75), (1, 5), (1e4, 1e-3), (0, 1), (1, 0)])
def test_box_bod_reaches_the_certified_values(start, batched):
    fit = levenberg_marquardt(problem_of(box_bod, start, batched=batched))
    assert fit.converged
    # Costly residuals stop sooner, at about a ten-thousandth of a standard error.
    np.testing.assert_allclose(fit.parameters, CERTIFIED, rtol=2e-6 if batched else 5e-5)
    np.testing.assert_allclose(np.sqrt(np.diag(fit.covariance)), ERRORS, rtol=1e-4)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_units_do_not_matter(unit):
    units = np.array([unit, 1 / unit])
    fit = levenberg_marquardt(problem_of(lambda b: unit * box_bod(b / units), units))
    np.testing.assert_allclose(fit.parameters / units, CERTIFIED, rtol=2e-6)


def test_an_active_bound_agrees_with_scipy():
    fit = levenberg_marquardt(problem_of(box_bod, (1, 1), lower=0, upper=[200, 9]))
    expected = least_squares(box_bod, (100, 0.75), bounds=(0, [200, 9]), ftol=1e-14, xtol=1e-14)
    np.testing.assert_allclose(fit.parameters, expected.x, rtol=1e-6)


def test_steps_that_blow_up_are_rejected():
    visited, last_good = [], np.array([100, 0.1])

    def fragile(b):
        visited.append((np.abs(b.real / last_good - 1) > 0.3).any())
        if visited[-1]:
            return box_bod(b) * np.nan
        last_good[:] = b.real
        return box_bod(b)

    fit = levenberg_marquardt(problem_of(fragile, (100, 0.1)))
    assert any(visited)
    np.testing.assert_allclose(fit.parameters, CERTIFIED, rtol=1e-5)


def test_a_start_that_blows_up_is_an_error():
    with pytest.raises(ValueError, match="not finite at the starting"):
        levenberg_marquardt(problem_of(lambda b: box_bod(b) * np.nan, (1, 1)))


def test_an_unidentifiable_product_has_a_huge_variance_and_the_rest_does_not():
    fit = levenberg_marquardt(problem_of(lambda b: box_bod([b[0] * b[1], b[2]]), (10, 10, 1)))
    errors = np.sqrt(np.diag(fit.covariance))
    assert errors[0] > 1e4 * fit.parameters[0]
    assert errors[2] == pytest.approx(ERRORS[1], rel=1e-3)


@pytest.mark.parametrize(("start", "converged"), [(2, False), (6, True)])
def test_a_peak_that_drifts_out_of_the_data_has_not_converged(start, converged):
    x = np.linspace(0, 10, 50)
    y = np.exp(-((x - 7) ** 2)) - 0.01  # the baseline pushes a misplaced peak away
    fit = levenberg_marquardt(problem_of(lambda b: np.exp(-((x - b[0]) ** 2)) - y, [start]))
    assert (abs(fit.parameters[0] - 7) < 0.01) == converged
    assert fit.converged == converged


def test_a_parameter_that_cannot_be_told_from_zero_has_converged():
    assert levenberg_marquardt(problem_of(lambda b: b[0] - np.array([-1, 1.01]), [3])).converged


def test_no_noise_is_claimed_without_a_spare_measurement():
    fit = levenberg_marquardt(problem_of(lambda b: box_bod(b)[:2], (100, 0.75)))
    assert np.abs(fit.residuals).max() < 1e-6
    assert np.isnan(fit.noise).all()


def test_each_group_gets_its_own_noise_unless_it_is_known():
    groups = np.repeat([0, 1], 400)
    y = 5 + np.random.default_rng(0).normal(0, np.array([0.01, 2])[groups])
    problem = problem_of(lambda p: p[0] - y, [1], groups=groups)
    np.testing.assert_allclose(levenberg_marquardt(problem).noise, [0.01, 2], rtol=0.1)
    known = levenberg_marquardt(replace(problem, sigma=[1, 2]))
    assert known.parameters[0] == pytest.approx(np.average(y, weights=1 / (1 + groups) ** 2))
    assert known.covariance[0, 0] == pytest.approx(1 / 500)


@pytest.mark.parametrize("shape", [(60, 5), (25, 15)])
def test_a_linear_model_is_bayesian_ridge(shape):
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape)
    y = x @ rng.normal(size=shape[1]) + rng.normal(size=len(x))
    fit = levenberg_marquardt(problem_of(lambda w: x @ w - y, np.zeros(shape[1]), n_mechanistic=0))
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    ridge = BayesianRidge(fit_intercept=False, tol=1e-12, **flat).fit(x, y)
    np.testing.assert_allclose(fit.parameters, ridge.coef_, atol=1e-4)
    np.testing.assert_allclose(fit.covariance, ridge.sigma_, atol=1e-4)
    np.testing.assert_allclose(
        [2 * fit.alpha, 2 * fit.beta[0]], [ridge.lambda_, ridge.alpha_], 1e-3
    )
    marginal = stats.multivariate_normal(
        cov=x @ x.T / ridge.lambda_ + np.eye(len(x)) / ridge.alpha_
    )
    assert fit.log_evidence == pytest.approx(marginal.logpdf(y), abs=1e-4)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(3, 12), st.integers(0, 2), st.integers(1, 20))
def test_the_posterior_agrees_with_dense_algebra_for_either_shape(n, n_mechanistic, n_weights):
    rng = np.random.default_rng(n)
    x = rng.normal(size=(n, n_mechanistic + n_weights))
    y = x @ rng.normal(size=x.shape[1])
    start = np.full(x.shape[1], 0.5)
    problem = problem_of(lambda p: x @ p - y, start, n_mechanistic=n_mechanistic, sigma=0.1)
    fit = levenberg_marquardt(problem, tol=0)

    prior = np.diag([0] * n_mechanistic + [2 * fit.alpha] * n_weights)
    hessian = x.T @ x / 0.01 + prior
    covariance = np.linalg.inv(hessian)
    leverages = np.diag(x @ covariance @ x.T) / 0.01
    np.testing.assert_allclose(fit.parameters, covariance @ x.T @ y / 0.01, atol=1e-3)
    np.testing.assert_allclose(fit.covariance, covariance, atol=1e-9)
    np.testing.assert_allclose(fit.leverages, leverages, atol=1e-9)
    assert fit.gamma == pytest.approx(leverages.sum() - n_mechanistic, abs=1e-7)
    log_likelihood = stats.norm(scale=0.1).logpdf(fit.residuals).sum()
    log_volume = (n_weights * np.log(2 * fit.alpha) - np.linalg.slogdet(hessian)[1]) / 2
    penalty = fit.parameters @ prior @ fit.parameters / 2
    assert fit.log_evidence == pytest.approx(log_likelihood + log_volume - penalty)


def test_a_mechanistic_parameter_beside_a_network_is_not_shrunk_and_a_warm_start_is_short():
    rng = np.random.default_rng(0)
    u, x = rng.normal(size=80), rng.uniform(-2, 2, (80, 1))
    y = 500 * u + np.sin(2 * x[:, 0]) + rng.normal(0, 0.05, 80)
    network = Network(1, (6,), 1)
    start = np.append(400, network.initial(rng, output_gain=0))
    problem = problem_of(lambda p: p[0] * u + network(p[1:], x)[:, 0] - y, start, n_mechanistic=1)
    fit = levenberg_marquardt(problem)
    assert fit.parameters[0] == pytest.approx(500, abs=0.02)
    assert fit.noise[0] == pytest.approx(0.05, rel=0.25)
    again = levenberg_marquardt(replace(problem, start=fit.parameters), warm=fit)
    assert len(again.history) < len(fit.history) / 2
    assert again.noise[0] == pytest.approx(fit.noise[0], rel=0.02)


def test_adam_survives_blow_ups_and_keeps_its_best_state():
    def differentiable(b):
        errors = b[0] * (1 - torch.exp(-b[1] * torch.tensor(DAYS))) - torch.tensor(DEMAND)
        return errors * (np.nan if b[0] > 216 else 1)

    problem = problem_of(box_bod, (150, 0.75), differentiable=differentiable)
    fit = adam(problem, epochs=600, learning_rate=0.2)
    assert fit.history["mse"].isna().any()
    assert np.mean(fit.residuals**2) == pytest.approx(fit.history["mse"].min())
    np.testing.assert_allclose(fit.parameters, CERTIFIED, rtol=1e-2)
    assert adam(replace(problem, upper=[200, 9]), epochs=200).parameters[0] == pytest.approx(200)


def torch_box_bod(b):
    return b[0] * (1 - torch.exp(-b[1] * torch.tensor(DAYS))) - torch.tensor(DEMAND)


@pytest.mark.parametrize(
    ("options", "converged"),
    [
        ({"epochs": 400, "learning_rate": 0.05}, True),
        ({"epochs": 5}, False),
        ({"epochs": 100, "learning_rate": 1e-9}, False),
        ({"epochs": 100, "learning_rate": 5, "patience": 2}, False),
    ],
)
@pytest.mark.parametrize("has_jacobian", [True, False])
def test_adam_says_whether_it_reached_the_minimum(options, converged, has_jacobian):
    problem = problem_of(box_bod, (150, 0.75), differentiable=torch_box_bod)
    fit = adam(problem if has_jacobian else replace(problem, linearize=None), **options)
    assert np.allclose(fit.parameters, CERTIFIED, rtol=0.01) == converged
    assert fit.converged == converged


@pytest.mark.parametrize("seed", range(3))
def test_more_iterations_never_give_a_worse_answer(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (30, 2))
    y = np.sin(x[:, 0]) * x[:, 1] + rng.normal(0, 0.3, 30)
    network = Network(2, (4,), 1)
    start = network.initial(rng)
    with_weights = problem_of(lambda w: network(w, x)[:, 0] - y, start, n_mechanistic=0)
    mechanistic = problem_of(box_bod, rng.uniform(0.5, 5, 2))

    limits = 1, 3, 6, 9, 12, 15, 20, 1000
    evidence = [levenberg_marquardt(with_weights, max_iter=n).log_evidence for n in limits]
    misfit = [np.sum(levenberg_marquardt(mechanistic, max_iter=n).residuals ** 2) for n in limits]
    assert np.diff(evidence).min() > -1e-9
    assert np.diff(misfit).max() <= 0
