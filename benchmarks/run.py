"""Run every benchmark, one after another, and print the figures of ``docs/benchmarks.md``.

Topics that summarise many cases also write each case to ``build/bench/``.
"""

import argparse
import importlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

TOPICS = (
    "sensitivity",
    "coverage",
    "regimes",
    "existing_runs",
    "reliability",
    "recipes",
    "yeast_recipe",
    "dynamics",
    "hybrids",
    "campaigns",
    "kinetics",
    "rate_laws",
    "solvers",
    "running_batch",
    "soft_sensor",
    "decanter",
    "distillation",
    "scaling",
)
COLUMNS = ("job", "ours", "peers", "ratio")


def measure(topic: str, quick: bool) -> list[dict[str, str]]:
    """Return one topic's rows."""
    return importlib.import_module(f"benchmarks.{topic}").measure(quick=quick)


def print_table(rows: list[dict[str, str]]) -> None:
    """Print the rows as a Markdown table."""
    print("|", " | ".join(name.capitalize() for name in COLUMNS), "|")
    print("|" + " --- |" * len(COLUMNS))
    for row in rows:
        print("|", " | ".join(row.get(name, "") for name in COLUMNS), "|")


def main() -> None:
    """Measure the topics that the command line names, each in a fresh process."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"any of {', '.join(TOPICS)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="fewer cases and seeds")
    options = parser.parse_args()
    if unknown := set(options.topics).difference(TOPICS):
        parser.error(f"unknown topics: {', '.join(sorted(unknown))}")
    # One thread for every tool, so that CPU times compare.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TQDM_DISABLE="1")
    for topic in options.topics or TOPICS:
        print(f"## {topic}\n", flush=True)
        began = time.monotonic()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print_table(pool.submit(measure, topic, options.quick).result())
        print(f"\nThis took {(time.monotonic() - began) / 60:.1f} minutes.\n", flush=True)


if __name__ == "__main__":
    main()
