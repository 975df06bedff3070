"""Runs in a SQLite file: those that finished, those that failed, and those that were asked for."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hybriduq.uncertainty.method import Runs
from hybriduq.uncertainty.runs.calls import Layout
from hybriduq.uncertainty.runs.ledger import Ledger
from hybriduq.uncertainty.runs.matching import same_design
from hybriduq.uncertainty.runs.repeatability import Unmoved
from hybriduq.uncertainty.space import Space

FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"hyUQ")

# x and y are little-endian float64. A run that was asked for has neither y nor a failure yet.
# An exchangeable run came from an exchangeable proposal, and so may answer another.
_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE runs (
    serial INTEGER PRIMARY KEY, x BLOB NOT NULL UNIQUE, y BLOB, failure TEXT, exchangeable INTEGER
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def _pack(rows: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in np.ascontiguousarray(rows, dtype="<f8")]


def _unpack(blobs: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(blobs), dtype="<f8").reshape(len(blobs), -1 if blobs else 0)


def store_file(path: str | os.PathLike[str]) -> Path:
    """Return the file that ``path`` names: ``runs.sqlite`` in a folder or after a final slash."""
    full = Path(path).expanduser().resolve()
    return full / "runs.sqlite" if full.is_dir() or not os.path.basename(path) else full


class Store:
    """A file of runs that one process holds at a time. Each write is a transaction.

    A store with no runs is dedicated to the inputs of ``space`` and to ``model_id``.
    Any other store must have been dedicated to the same.
    """

    def __init__(self, path: str | os.PathLike[str], space: Space, model_id: Any) -> None:
        self.path, self.space, self.names = store_file(path), space, space.names
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._explained(), contextlib.ExitStack() as on_failure:
            self._db = sqlite3.connect(self.path, timeout=1)
            on_failure.callback(self.close)
            version = self._prepare()
            self._claim(space.describe(), None if model_id is None else str(model_id))
            if version == 1:
                self._migrate()
            on_failure.pop_all()

    def close(self) -> None:
        """Fold the log into the file and release it."""
        self._db.close()

    def refusal(self, origin: str) -> ValueError:
        """Return the error for a store whose runs come from ``origin``."""
        return ValueError(
            f"The store {self.path} holds runs from {origin}Its runs are untouched; give store="
            " another path to start afresh."
        )

    def fact(self, name: str) -> Any:
        """Return what `note` recorded under ``name``, or None."""
        return json.loads(self._one("SELECT json FROM facts WHERE name = ?", name) or "null")

    def note(self, **facts: Any) -> None:
        """Record facts about the runs. Arrays come back as lists."""
        texts = (json.dumps(fact, default=lambda array: array.tolist()) for fact in facts.values())
        self._write("REPLACE INTO facts VALUES (?, ?)", zip(facts, texts, strict=True))

    @property
    def layout(self) -> Layout | None:
        """The layout of the stored outputs. Set it before the first `add`."""
        if (fact := self.fact("layout")) is None:
            return None
        return Layout({name: tuple(shape) for name, shape in fact["shapes"]}, fact["resolution"])

    @layout.setter
    def layout(self, layout: Layout) -> None:
        self.note(layout={"shapes": list(layout.shapes.items()), "resolution": layout.resolution})

    @property
    def unmoved(self) -> Unmoved:
        """The output columns that showed nothing but a solver's error."""
        return Unmoved(*self.fact("unmoved") or ([], [], []))

    @property
    def given(self) -> Runs | None:
        """The runs that a campaign was given as a table. Unlike its own, they may repeat."""
        if (fact := self.fact("given")) is None:
            return None
        return Runs(np.array(fact["x"]), np.array(fact["y"]), Layout.resolution)

    def enlist(self, x: np.ndarray, exchangeable: bool) -> None:
        """Keep runs (n, d) that are asked for."""
        statement = "INSERT OR IGNORE INTO runs (x, exchangeable) VALUES (?, ?)"
        self._write(statement, [(run, exchangeable) for run in _pack(x)])

    def add(self, x: np.ndarray, y: np.ndarray, exchangeable: bool = False) -> None:
        """Keep finished runs: inputs (n, d) and outputs (n, m)."""
        statement = """INSERT INTO runs (x, y, exchangeable) VALUES (?, ?, ?)
            ON CONFLICT (x) DO UPDATE SET y = excluded.y, failure = NULL"""
        self._write(
            statement, [(*run, exchangeable) for run in zip(_pack(x), _pack(y), strict=True)]
        )

    def add_failed(self, x: np.ndarray, reason: str, exchangeable: bool = False) -> None:
        """Keep failed runs (n, d)."""
        statement = """INSERT INTO runs (x, failure, exchangeable) VALUES (?, ?, ?)
            ON CONFLICT (x) DO UPDATE SET failure = excluded.failure"""
        self._write(statement, [(run, reason, exchangeable) for run in _pack(x)])

    def forget_failures(self) -> None:
        """Let the failed runs be made again."""
        self._write("UPDATE runs SET failure = NULL", [()])

    def listing(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return every run's serial number, its inputs, and whether it is exchangeable."""
        rows = self._all("SELECT serial, x, exchangeable FROM runs ORDER BY serial")
        serials, x, exchangeable = zip(*rows, strict=True) if rows else ((), (), ())
        return np.array(serials, dtype=int), _unpack(x), np.array(exchangeable, dtype=bool)

    def serials(self, x: np.ndarray) -> np.ndarray:
        """Return the serial numbers of the runs with exactly these inputs; 0 if there is none."""
        rows = self._each("SELECT serial FROM runs WHERE x = ?", x)
        return np.array([row[0] if row else 0 for row in rows], dtype=int)

    def ledger(self, x: np.ndarray, exchangeable: bool = False) -> Ledger:
        """Return what is stored of the runs with exactly these inputs."""
        ledger, finished = Ledger(x, exchangeable), {}
        for row, stored in enumerate(self._each("SELECT y, failure FROM runs WHERE x = ?", x)):
            y, failure = stored or (None, None)
            if y is not None:
                finished[row] = y
            elif failure is not None:
                ledger.reasons[row] = failure
        if finished:
            ledger.finish(np.array(list(finished)), _unpack(list(finished.values())))
        return ledger

    def finished(self, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs and outputs of the first ``limit`` finished runs."""
        rows = self._all("SELECT x, y FROM runs WHERE y IS NOT NULL ORDER BY serial LIMIT ?", limit)
        return _unpack([x for x, _ in rows]), _unpack([y for _, y in rows])

    def scattered(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs and outputs of up to ``count`` finished runs, picked at random."""
        serials = [row[0] for row in self._all("SELECT serial FROM runs WHERE y IS NOT NULL")]
        picked = np.random.default_rng(0).permutation(serials)[:count].tolist()
        rows = [self._all("SELECT x, y FROM runs WHERE serial = ?", each)[0] for each in picked]
        return _unpack([x for x, _ in rows]), _unpack([y for _, y in rows])

    def settled(self) -> Runs:
        """Return every run that has finished or failed, after those that a table has given."""
        layout = self.layout or Layout({})
        width = sum(layout.sizes)
        blank = np.full(width, np.nan, dtype="<f8").tobytes()
        query = "SELECT x, y, failure FROM runs WHERE y NOTNULL OR failure NOTNULL ORDER BY serial"
        rows = self._all(query)
        x = _unpack([x for x, _, _ in rows]).reshape(-1, len(self.names))
        y = self.unmoved.levelled(_unpack([y or blank for _, y, _ in rows]).reshape(-1, width))
        if given := self.given:
            x, y = np.concatenate([given.x, x]), np.concatenate([given.y, y])
        return Runs(x, y, layout.resolution, reasons=[why for _, y, why in rows if y is None])

    def n_settled(self) -> tuple[int, int]:
        """Count the runs that have finished or failed: all of them, and the exchangeable ones."""
        query = "SELECT count(*), total(exchangeable) FROM runs WHERE y NOTNULL OR failure NOTNULL"
        ((every, exchangeable),) = self._all(query)
        return every, int(exchangeable)

    def _prepare(self) -> int:
        """Create the tables in an empty file, refuse any but a store, and return its format."""
        # Exclusive locking lets the write-ahead log work on a cluster's network drive.
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if not self._one("PRAGMA page_count") and not self.path.stat().st_size:
            self._db.executescript(_SCHEMA)
        if self._one("PRAGMA application_id") != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is some other file")
        if (version := self._one("PRAGMA user_version")) not in (1, FORMAT_VERSION):
            raise sqlite3.DatabaseError(f"it has format {version}, and we read {FORMAT_VERSION}")
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = NORMAL")
        return version

    def _claim(self, design: str, model_id: str | None) -> None:
        has_given = "SELECT 1 FROM facts WHERE name = 'given'"
        if not (self._one("SELECT 1 FROM runs LIMIT 1") or self._one(has_given)):
            self._write("DELETE FROM facts", [()])
            self.note(names=self.names, design=design, model_id=model_id)
        elif self.fact("names") != self.names or not same_design(self.fact("design"), design):
            raise self.refusal(f"other inputs.\nStored: {self.fact('design')}\nGiven: {design}\n")
        elif (stored := self.fact("model_id")) != model_id:
            raise self.refusal(f"another model: its model_id is {stored!r}, not {model_id!r}. ")

    def _migrate(self) -> None:
        """Bring format 1, that of release 0.1.0, up to date in one transaction."""
        rows = self._all("SELECT serial, x FROM runs")
        # The runs of a PEM or pick-freeze design share values with one another. Scattered runs
        # share only the inputs that are fixed.
        scattered = np.ones(len(rows), dtype=bool)
        for column in _unpack([x for _, x in rows]).T:
            values, which, counts = np.unique(column, return_inverse=True, return_counts=True)
            scattered &= (counts[which] == 1) | (len(values) == 1)
        flags = zip(scattered.tolist(), (serial for serial, _ in rows), strict=True)
        # That release made no blind search, which is what unseen=1 asks for.
        facts = {"released_runs": len(rows), "settings": {"unseen": 1}} if rows else {}

        self._db.execute("BEGIN")
        self._db.execute("ALTER TABLE runs ADD COLUMN failure TEXT")
        self._db.execute("ALTER TABLE runs ADD COLUMN exchangeable INTEGER")
        self._db.executemany("UPDATE runs SET exchangeable = ? WHERE serial = ?", flags)
        self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self.note(**facts)  # and commit

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            busy = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
            cause = "another analysis is using it" if busy else error
            raise OSError(f"Cannot use the store {self.path}: {cause}.") from error
        except sqlite3.DatabaseError as error:
            raise ValueError(
                f"{self.path} cannot be read as a store of runs: {error}. Give store= another path."
            ) from error

    def _all(self, query: str, *values: Any) -> list[Any]:
        with self._explained():
            return self._db.execute(query, values).fetchall()

    def _one(self, query: str, *values: Any) -> Any:
        rows = self._all(query, *values)
        return rows[0][0] if rows else None

    def _each(self, query: str, x: np.ndarray) -> list[Any]:
        with self._explained():
            return [self._db.execute(query, (run,)).fetchone() for run in _pack(x)]

    def _write(self, statement: str, rows: Iterable[Any]) -> None:
        with self._explained(), self._db:
            self._db.executemany(statement, rows)
