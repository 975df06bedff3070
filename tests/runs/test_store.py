import contextlib
import multiprocessing
import sqlite3
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from tqdm import tqdm

import hybriduq as hq

INPUTS = {"a": stats.uniform(0.5, 1), "b": stats.uniform(0.5, 1)}
#: One round of 64 runs.
ONE_ROUND = {"method": "qmc", "max_runs": 66}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "new folder" / "runs.db"


def run(model, store, inputs=INPUTS, **options):
    """Return the result, and the inputs of the runs that were really made."""
    made = []

    def counted(**x):
        made.extend(np.column_stack(list(x.values())))
        return model(**x)

    return hq.analyze(counted, inputs, store=store, **options), made


def product(a, b):
    return a * b


def fields(a, b):
    return {"y": a * b, 2: np.multiply.outer(a, [1.0, 2.0])}


@pytest.mark.parametrize("vectorized", [True, False])
@pytest.mark.parametrize("options", [{}, {"method": "pem"}, ONE_ROUND])
def test_a_second_call_repeats_two_runs_and_counts_the_same(store, vectorized, options):
    first, _ = run(fields, store, vectorized=vectorized, **options)
    second, made = run(fields, store, vectorized=vectorized, **options)
    np.testing.assert_equal(first.variance, second.variance)
    assert (first.n_runs, first.n_check_runs) == (second.n_runs, second.n_check_runs)
    assert len(made) == 2
    assert [path.name for path in store.parent.iterdir()] == ["runs.db"]


def test_a_smaller_tol_reuses_the_stored_runs(tmp_path):
    rough, _ = run(product, tmp_path, method="qmc", tol=0.1, unseen=1)
    fine, made = run(product, tmp_path, method="qmc", tol=0.03, unseen=1)
    assert len(made) == fine.n_runs - rough.n_runs + 4 > 4


def test_good_runs_outlive_failed_ones(store):
    with pytest.raises(hq.FailedRunsError, match="in the store") as caught:
        run(lambda a, b: a * b if a < 1.3 else 1 / 0, store, vectorized=False, **ONE_ROUND)
    result, made = run(product, store, vectorized=False, **ONE_ROUND)
    assert result.variance == run(product, None, vectorized=False, **ONE_ROUND)[0].variance
    assert len(made) == len(caught.value.reasons) + 2


class OtherComputer:
    """A distribution whose quantiles are off in their last digits."""

    def __init__(self, law, error):
        self.law, self.error, self.cdf = law, error, law.cdf

    def ppf(self, p):
        return self.law.ppf(p) * (1 + self.error * np.cos(1e3 * p))


LAWS = {
    "ordinary": stats.norm(2, 0.1),
    "through zero": stats.norm(0, 1e-6),
    "many decades": stats.loguniform(1e-20, 1),
    "late digits": stats.norm(1e6, 1e-3),
}


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("options", [{"max_runs": 40}, {"method": "pem"}, ONE_ROUND])
def test_round_off_costs_no_run_and_confuses_none(store, law, options):
    def model(a, b):
        return a + LAWS[law].cdf(b)

    inputs = INPUTS | {"b": LAWS[law]}
    error = 1e-15 if law == "late digits" else 3e-12
    here, there = ({n: OtherComputer(d, e) for n, d in inputs.items()} for e in (0, error))
    first, _ = run(model, store, here, **options)
    second, made = run(model, store, there, **options)
    assert len(made) == 2
    assert second.variance == pytest.approx(first.variance, rel=1e-3)


@pytest.mark.parametrize("law", LAWS)
def test_close_runs_of_a_longer_design_are_not_taken_for_stored_ones(store, law):
    def model(a, b):
        return a * LAWS[law].cdf(b)

    inputs = INPUTS | {"b": LAWS[law]}
    run(model, store, inputs, method="qmc", tol=0.1)
    stored, fresh = (run(model, s, inputs, method="qmc", tol=0.04)[0] for s in (store, None))
    np.testing.assert_array_equal(stored.total_order, fresh.total_order)


def test_a_surrogate_takes_stored_runs_in_place_of_other_points(store):
    run(product, store, rng=1, unseen=1)
    result, made = run(product, store, rng=2, unseen=1)
    assert len(made) == 2
    assert result.variance == pytest.approx(25 / 144, rel=result.error + 1e-6)


@pytest.mark.parametrize("options", [{"method": "pem"}, ONE_ROUND])
def test_a_surrogate_never_takes_the_runs_of_a_structured_design(store, options):
    run(product, store, **options)
    assert run(product, store)[0].variance == run(product, None)[0].variance


@settings(derandomize=True, deadline=None, max_examples=5)
@given(st.integers(3, 50))
def test_a_call_that_exchanges_runs_resumes_to_the_same_result(tmp_path_factory, stop):
    calls = iter(range(1000))

    def interrupted(a, b):
        if next(calls) == stop:
            raise KeyboardInterrupt
        return np.sin(a * b)

    stores = [tmp_path_factory.mktemp("runs") for _ in range(2)]
    for store in stores:
        run(lambda a, b: np.sin(a * b), store, rng=1, max_runs=20, vectorized=False)
    with pytest.raises(KeyboardInterrupt):
        run(interrupted, stores[0], vectorized=False)
    resumed, whole = (run(interrupted, store, vectorized=False)[0] for store in stores)
    assert (resumed.variance, resumed.n_runs) == (whole.variance, whole.n_runs)


@pytest.mark.parametrize("vectorized", [True, False])
@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (product, {"inputs": INPUTS | {"b": stats.uniform(0.5, 1.000001)}}, "other inputs"),
        (product, {"inputs": INPUTS | {"b": 1.0}}, "other inputs"),
        (product, {"model_id": "v2"}, "model_id is None, not 'v2'"),
        (lambda a, b: 1.0001 * a * b, {}, "changed"),
        (lambda a, b: np.minimum(a * b, 1.2), {}, "changed"),
        (lambda a, b: {"y": a * b}, {}, "changed"),
        (lambda a, b: 1 / 0, {}, "changed"),
    ],
)
def test_another_study_is_refused_and_loses_nothing(store, model, options, message, vectorized):
    run(product, store, vectorized=vectorized, **ONE_ROUND)
    with pytest.raises(ValueError, match=message):
        run(model, store, vectorized=vectorized, **ONE_ROUND, **options)
    assert len(run(product, store, vectorized=vectorized, **ONE_ROUND)[1]) == 2


def with_dip(depth):
    """Return a model that differs from `product` only in a fifth of its runs, in their middle."""
    return lambda a, b, depth=depth: a * b * (1 - depth * (np.abs(a * b - 0.95) < 0.1))


@pytest.mark.parametrize("vectorized", [True, False])
@pytest.mark.parametrize("original", [product, with_dip(0)], ids=["code", "default"])
def test_an_edit_that_spares_the_extreme_runs_is_refused(store, original, vectorized):
    options = {"vectorized": vectorized, "method": "qmc", "max_runs": 500}
    run(original, store, **options)
    with pytest.raises(ValueError, match="changed"):
        run(with_dip(0.3), store, **options)
    assert len(run(original, store, **options)[1]) == 2


@pytest.mark.parametrize("in_closure", [True, False])
def test_a_new_value_of_an_outside_variable_is_refused(store, in_closure):
    def with_depth(depth):
        if in_closure:
            return lambda a, b: a * b * (1 - depth * (np.abs(a * b - 0.95) < 0.1))
        code = "lambda a, b: a * b * (1 - depth * (abs(a * b - 0.95) < 0.1))"
        return eval(code, {"depth": depth})

    options = {"method": "qmc", "max_runs": 500}
    run(with_depth(0), store, **options)
    with pytest.raises(ValueError, match="changed"):
        run(with_depth(0.3), store, **options)
    assert len(run(with_depth(0), store, **options)[1]) == 2


def test_an_edit_that_changes_no_run_is_checked_once(store):
    first, _ = run(product, store, **ONE_ROUND)
    (second, checked), (_, again) = (run(with_dip(0), store, **ONE_ROUND) for _ in range(2))
    assert (second.variance, second.n_runs) == (first.variance, first.n_runs)
    assert (len(checked), len(again)) == (2 + 16, 2)


SESSION = """
import numpy as np

class Tank:
    __slots__ = ("seconds",)

    @property
    def size(self):
        return max(2.0, EDIT)

    def outlet(self, a, b):
        self.seconds = started["at"]
        return a * b * self.size if "x" in {"x", "y"} else None

class Options(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self

units, log, counts, n_calls = [Tank()], [1.0] * session, {"runs": session}, session
started, options = {"at": 0.1 * session}, Options(values=1.0, items=session)

def model(a, b):
    global n_calls
    n_calls += 1
    counts["runs"] += len(a)
    log.append((a, started))
    return options.values * units[0].outlet(a, b)
"""


def test_an_edit_is_noticed_in_an_object_that_the_model_uses(store):
    for edit, n_runs in ("1", 66), ("2", 2 + 16):
        names = {"__name__": "notebook", "session": 0}
        exec(SESSION.replace("EDIT", edit), names)
        hq.analyze(names["model"], INPUTS, store=store, **ONE_ROUND)
        assert names["counts"]["runs"] == n_runs


def test_counters_clocks_logs_and_wrappers_are_no_edit(store):
    for session in range(3):
        names = {"__name__": "notebook", "session": session, "EDIT": 1}
        exec(compile("\n" * session + SESSION, f"cell {session}", "exec"), names)
        model = names["model"]
        if session < 2:
            hq.analyze(model, INPUTS, store=store, **ONE_ROUND)
        else:
            run(model, store, **ONE_ROUND)
        assert names["counts"]["runs"] - session == (2 if session else 66)


@pytest.mark.parametrize("vectorized", [True, False])
def test_a_noisy_model_resumes_until_it_changes_beyond_its_noise(tmp_path, vectorized):
    rng = np.random.default_rng(0)

    def noisy(shift):
        return lambda a, b: a * b + shift + rng.normal(0, 0.02, np.shape(a))

    for trial in range(10):
        options = {"store": tmp_path / f"{trial}.db", "vectorized": vectorized} | ONE_ROUND
        first, second = (run(noisy(0), **options)[0] for _ in range(2))
        assert (first.variance, first.n_runs) == (second.variance, second.n_runs)
        with pytest.raises(ValueError, match="changed"):
            run(noisy(0.6), **options)


def test_a_solver_that_depends_slightly_on_its_batch_resumes(store):
    def model(a, b):
        return a * b * (1 + 1e-5 * np.sin(len(a)))

    assert run(model, store)[0].variance == run(model, store)[0].variance


def test_a_scalar_model_is_checked_when_a_resumed_call_vectorises_it(store):
    run(lambda a, b: a / np.max([a, b]), store, vectorized=False, max_runs=30)
    with pytest.raises(ValueError, match="mixes"):
        run(lambda a, b: a / np.max([a, b]), store)


def test_other_files_are_refused_untouched(tmp_path):
    results, database, future = (tmp_path / name for name in ("results.csv", "lims.db", "next.db"))
    results.write_text("a,b\n1,2\n")
    with contextlib.closing(sqlite3.connect(database)) as db:
        db.execute("CREATE TABLE samples (id)")
    run(product, future, method="pem")
    with contextlib.closing(sqlite3.connect(future)) as db:
        db.execute("PRAGMA user_version = 99")
    for path, message in [(results, "store of runs"), (database, "other"), (future, "format 99")]:
        before = path.read_bytes()
        with pytest.raises(ValueError, match=message):
            run(product, path)
        assert path.read_bytes() == before


def test_a_store_in_use_is_refused(store):
    with pytest.raises(hq.FailedRunsError, match="another analysis is using it"):
        run(lambda a: run(product, store), store, {"a": 1.0}, vectorized=False)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_moment_loses_no_finished_run(tmp_path, monkeypatch):
    # A forked child that dies would keep the lock that tqdm shares between processes.
    monkeypatch.setattr(tqdm, "_lock", threading.RLock(), raising=False)
    context = multiprocessing.get_context("fork")
    started, n = context.RawValue("i"), 1000

    def model(a):
        started.value += 1
        return a

    def analyze(path):
        return hq.analyze(model, {"a": hq.Ensemble(n)}, vectorized=False, store=path)

    # Most of the time goes into creating the file and writing to it, so the kills land there.
    for trial, delay in enumerate(np.geomspace(0.002, 0.15, 12)):
        path, started.value = tmp_path / f"{trial}.db", 0
        for _ in range(2):
            child = context.Process(target=analyze, args=(path,))
            child.start()
            time.sleep(delay)
            child.kill()
            child.join()
        assert analyze(path).mean == (n - 1) / 2
        under_way, checks = 2, 1 + 2 + 2
        assert started.value <= n + under_way + checks


def test_a_final_slash_names_a_folder(tmp_path):
    run(product, f"{tmp_path}/results/", method="pem")
    assert (tmp_path / "results" / "runs.sqlite").is_file()
