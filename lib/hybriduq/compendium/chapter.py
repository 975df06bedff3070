"""A notebook's link to the compendium: what it reads, and the figures and claims it writes."""

import inspect
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython import get_ipython
from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure

from hybriduq import plots, tables
from hybriduq.compendium import captions
from hybriduq.compendium.answers import ANSWERS, Answer, WrongKindError, plain
from hybriduq.compendium.layout import (
    CALLER_VARIABLE,
    DEFAULTS_VARIABLE,
    DRAFT_VARIABLE,
    OUTPUT_VARIABLE,
    RECORD,
    find_root,
)


class Chapter:
    """One notebook's files, claims and exercises. Creating it applies the figure style.

    Nothing is written into the checkout's ``figures/`` or ``data/``. Under ``run_all.py`` files go
    to that run's folder, and the runner publishes them; in JupyterLab they go to
    ``build/interactive/``.

    Parameters
    ----------
    paper
        The folder under ``figures/``: ``electrosynthesis``, ``decanter``, ``distillation`` or
        ``beyond``.
    """

    def __init__(self, paper: str) -> None:
        self.paper = paper
        self.root = find_root(Path.cwd())
        self.headless = OUTPUT_VARIABLE in os.environ
        self.output = Path(os.environ.get(OUTPUT_VARIABLE, self.root / "build" / "interactive"))
        self._claims: dict[str, dict[str, str]] = {}
        self._skipped: list[str] = []
        self._answers: dict[str, str] = {}
        plots.use_style()
        if shell := get_ipython():  # the book takes a figure's plain text as its alternative text
            plt.close(plt.figure())  # the first figure resets how figures are shown
            as_text = shell.display_formatter.formatters["text/plain"]
            as_text.for_type(Figure, lambda figure, out, _: out.text(captions.describe(figure)))

    def data(self, name: str, own: str = "") -> Path:
        """Return the path of a data file: the compendium's, or the reader's own.

        Parameters
        ----------
        name
            The file's path below ``data/``, with its suffix.
        own
            The path of a file to use instead, unless it is empty. A relative one starts where
            ``run_all.py`` was called. In JupyterLab it starts beside the notebook, or else at the
            top of the compendium, where ``make lab`` is typed.
        """
        if own:
            caller = os.environ.get(CALLER_VARIABLE)
            folders = [Path(caller)] if caller else [Path.cwd(), self.root]
            paths = dict.fromkeys(folder / Path(own).expanduser() for folder in folders)
            if found := [path for path in paths if path.exists()]:
                return found[0]
            raise FileNotFoundError(f"There is no file {' or '.join(map(str, paths))}.")
        regenerated = self.output / "data" / name
        return regenerated if self.headless and regenerated.exists() else self.root / "data" / name

    def write_data(self, table: pd.DataFrame, name: str) -> None:
        """Write a regenerated data file, which ``make studies`` publishes.

        Parameters
        ----------
        table
            The data. Its columns are written to ten significant digits, and its index is left out.
        name
            The file's path below ``data/``, with its suffix.
        """
        self._write(table, self.output / "data" / name, digits=10)

    def study(self, name: str, compute: Callable[[], pd.DataFrame], *, rerun: bool) -> pd.DataFrame:
        """Return a slow study's table, either computed or as it was committed.

        Parameters
        ----------
        name
            The study's name. Its file is ``data/studies/<name>.csv``.
        compute
            A function without arguments that runs the study and returns its table.
        rerun
            Whether to call ``compute`` and write its table, instead of reading the file.
        """
        file = f"studies/{name}.csv"
        if rerun:
            table = compute()
            self.write_data(table, file)
            return table
        self.say(f"*Read from `data/{file}`; `make studies` recomputes it.*")
        return tables.read_table(self.data(file))

    def figure(self, figure: Figure, name: str, numbers: pd.DataFrame | None = None) -> None:
        """Show a figure, and save it as PDF and PNG. A smoke run makes quick drafts of them.

        Parameters
        ----------
        figure
            The matplotlib figure. It is closed afterwards.
        name
            The name of its files in ``figures/<paper>/``, without a suffix.
        numbers
            The plotted numbers, which are saved as a CSV file of the same name.
        """
        is_draft = bool(os.environ.get(DRAFT_VARIABLE))
        _, png = plots.save(figure, self.output / "figures" / self.paper / name, draft=is_draft)
        if numbers is not None:
            self.table(numbers, name)
        display(Image(png, alt=captions.describe(figure)) if is_draft else figure)
        plt.close(figure)

    def table(self, table: pd.DataFrame, name: str) -> pd.DataFrame:
        """Save a table as CSV beside the figures, and return it.

        Parameters
        ----------
        table
            The table. Its columns are written to six significant digits, and its index is left out.
        name
            The name of its file in ``figures/<paper>/``, without a suffix.
        """
        self._write(table, self.output / "figures" / self.paper / f"{name}.csv", digits=6)
        return table

    def claim(self, claim: str, published: str, ours: str, *, holds: bool | None = None) -> None:
        """Record one of the paper's claims, and show it with its verdict.

        Parameters
        ----------
        claim
            What the paper says, as a sentence without its full stop. The same text again replaces
            the earlier record.
        published
            The paper's number or finding, as text with its unit.
        ours
            This notebook's number or finding, in the same form.
        holds
            The computed comparison: True gives the verdict ``reproduced``, and False ``differs``.
            Give it only if our result could have contradicted the paper. Leave it out where ours
            rests on simulated data in place of the paper's, or on a model that was built to agree
            with the paper: the verdict is then ``stand-in``.
        """
        verdict = "stand-in" if holds is None else "reproduced" if holds else "differs"
        self._claims[claim] = {
            "paper": self.paper,
            "claim": claim,
            "published": published,
            "ours": ours,
            "verdict": verdict,
        }
        self.say(f"> **Claim ({verdict}).** {claim}. Paper: {published}. Here: {ours}.")

    def expect(self, holds: Any, conclusion: str) -> None:
        """Assert a conclusion that the text draws from the results at the default parameters.

        If it does not hold, a run of ``run_all.py`` with those parameters fails. A reader may have
        changed the seed or the model, so any other run only says that the text does not apply.

        Parameters
        ----------
        holds
            A truth value, or an array of them that must all be true.
        conclusion
            What the text says, as a clause.
        """
        if np.all(holds):
            return
        if os.environ.get(DEFAULTS_VARIABLE):
            raise AssertionError(f"The text says that {conclusion}, and the results do not.")
        self.say(f"**Note.** The text says that {conclusion}. That does not hold in this run.")

    def skip(self, reason: str) -> None:
        """Say that a part of the notebook is left out. Its committed figures and claims stay.

        Parameters
        ----------
        reason
            What is left out and how to get it, in Markdown.
        """
        self._skipped.append(reason)
        self.say(f"**Skipped.** {reason}")

    def say(self, markdown: str) -> None:
        """Show prose that quotes computed numbers.

        Parameters
        ----------
        markdown
            The text in Markdown, usually an f-string.
        """
        display(Markdown(markdown))

    def explore(self, draw: Callable[..., Figure], **ranges: tuple[float, float, float]) -> None:
        """Show a figure, with sliders in a live session. A headless run shows the figure alone.

        Parameters
        ----------
        draw
            A function that returns a matplotlib figure. Each of its arguments needs a default, at
            which the figure and the sliders start.
        **ranges
            ``argument=(low, high, step)`` for each argument of ``draw`` that gets a slider. A
            ``step`` that is an ``int`` gives a slider of whole numbers.
        """
        first = draw()
        plt.close(first)
        if self.headless:
            return display(first)
        import ipywidgets

        # The figure is an output of its own, since a saved notebook does not keep its widgets.
        shown = display(first, display_id=True)

        def redraw(_change: object) -> None:
            figure = draw(**{name: slider.value for name, slider in sliders.items()})
            plt.close(figure)
            shown.update(figure)

        sliders: dict[str, Any] = {}
        for name, (low, high, step) in ranges.items():
            kind = ipywidgets.IntSlider if isinstance(step, int) else ipywidgets.FloatSlider
            sliders[name] = kind(
                value=inspect.signature(draw).parameters[name].default,
                description=name,
                min=low,
                max=high,
                step=step,
                continuous_update=False,
                style={"description_width": "initial"},
            )
            sliders[name].observe(redraw, names="value")
        display(ipywidgets.VBox(list(sliders.values())))

    def solution(self, name: str, value: Any, *, rtol: float = 0, atol: float = 0) -> None:
        """Record the right answer to an exercise. It leaves the reader's own answer alone.

        Parameters
        ----------
        name
            The variable that the exercise asks for. No two exercises share one.
        value
            A number, a name, True or False, or a sequence or set of one of these kinds.
        rtol
            How far a right answer may lie from ``value``, relative to it.
        atol
            The same in the answer's own unit. The two tolerances add up.
        """
        self._answers[name] = Answer(plain(value), rtol, atol).encode()

    def check(
        self,
        answer: Any,
        is_right: str | Callable[[Any], Any],
        hint: str,
        *,
        at: Sequence[Any] | None = None,
    ) -> None:
        """Print whether a reader's answer is right, or else a hint. It never raises an error.

        Parameters
        ----------
        answer
            The reader's answer. ``None`` is no answer yet.
        is_right
            The name given to ``solution``, or a function that judges the answer.
        hint
            What to try, without giving the answer away.
        at
            If the exercise asks for a function: the arguments to call it with. What it returns
            is then compared with the solution.
        """
        if answer is None:
            return print("Not answered yet.")
        if at is not None and not callable(answer):
            return print(f"Not yet. The answer should be a function. {hint}")
        if isinstance(is_right, str):
            known = self._committed_answers() | self._answers
            if is_right not in known:
                return print(f"This check needs the file {ANSWERS} beside the notebook.")
            is_right = Answer.decode(known[is_right]).accepts
        try:
            correct = bool(is_right(answer if at is None else answer(*at)))
        except WrongKindError as error:
            return print(f"Not yet. {error} {hint}")
        except Exception as error:  # the reader's code may fail in any way
            return print(f"Not yet. Trying your answer gave this error: {error}. {hint}")
        print("Correct." if correct else f"Not yet. {hint}")

    def close(self) -> None:
        """End the notebook. ``run_all.py`` takes a notebook that never got here as failed."""
        self.output.mkdir(parents=True, exist_ok=True)
        claims = list(self._claims.values())
        record = {"claims": claims, "answers": self._answers, "skipped": self._skipped}
        (self.output / RECORD).write_text(json.dumps(record), encoding="utf-8")

    def _committed_answers(self) -> dict[str, str]:
        path = self.root / "notebooks" / ANSWERS
        return json.loads(path.read_bytes()) if path.exists() else {}

    @staticmethod
    def _write(table: pd.DataFrame, path: Path, digits: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        tables.write_table(table, path, digits=digits)
