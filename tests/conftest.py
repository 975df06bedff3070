import functools
import http.server
import os
import sys
import threading

import pytest

# The tests run in parallel processes, so each keeps to one thread.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[name] = "1"
os.environ["MPLBACKEND"] = "agg"
# As in compendium/execution.py: nbformat would spend over two seconds on this optional grammar.
sys.modules["rfc3987_syntax"] = None


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address and folder of a server on this computer."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", folder
        server.shutdown()
