from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scipy import stats
from threadpoolctl import threadpool_info, threadpool_limits

import hybriduq as hq
from hybriduq.threads import single_threaded, single_threaded_torch


def counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def two_threads():
    with threadpool_limits(2, "blas"):
        if counts() != {2}:
            pytest.skip("this BLAS has no thread setting")
        yield


def test_the_limit_nests_and_is_lifted_after_an_error():
    with pytest.raises(ZeroDivisionError), single_threaded():
        with single_threaded():
            pass
        assert counts() == {1}
        raise ZeroDivisionError
    assert counts() == {2}


def test_a_users_model_keeps_its_threads():
    seen = set()
    hq.analyze(lambda x: seen.update(counts()) or x, {"x": stats.norm()})
    assert seen == counts() == {2}


def test_analyses_in_parallel_threads_leave_the_setting_as_it_was():
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda _: hq.analyze(lambda x: x, {"x": stats.norm()}), range(6))
    assert [result.variance for result in results] == pytest.approx([1] * 6, abs=1e-3)
    assert counts() == {2}


def test_torch_gets_its_threads_back():
    torch.set_num_threads(2)
    with single_threaded_torch():
        inside = torch.get_num_threads()
    after = torch.get_num_threads()
    torch.set_num_threads(1)
    assert (inside, after) == (1, 2)
