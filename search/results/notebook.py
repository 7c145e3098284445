"""A study's progress and its result, as Jupyter shows them."""

import html
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from paceline.models.errors import InputError
from paceline.search.results.following import following
from paceline.search.results.summary import Summary, summarise
from paceline.search.results.wording import findings, progress_line, scores, trial_counts
from paceline.search.studies import Studies

_LEFT = 'style="text-align: left; vertical-align: top"'
_LITERAL = 'class="tex2jax_ignore mathjax_ignore"'  # or text between two dollar signs would be typeset


def summary_html(summary: Summary) -> str:
    rows = findings(summary) + [
        ("Pareto", f"trial {one.number}: {scores(summary, one)}") for one in summary.pareto or ()
    ]
    cells = (
        f"<tr><th {_LEFT}>{html.escape(head)}</th><td {_LEFT}>{html.escape(text)}</td></tr>" for head, text in rows
    )
    return f"<table {_LITERAL}>{''.join(cells)}</table>"


@contextmanager
def live(name: str) -> Iterator[None]:
    """In a kernel, one bar and one line that change in place. Elsewhere, nothing."""
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    if not getattr(shell, "kernel", None):
        yield
        return
    handle = sys.modules["IPython.display"].display(_bar(name, 0, "starting"), raw=True, display_id=True)
    try:
        with following(name, lambda _, now: handle.update(_bar(name, now.progress, progress_line(now)), raw=True), 1):
            yield
    finally:
        with suppress(InputError, OSError):
            last = summarise(Studies().get(name))
            text = f"{last.state}: {last.reason or trial_counts(last)}"
            handle.update(_bar(name, last.progress, text), raw=True)


def _bar(name: str, progress: float, text: str) -> dict[str, str]:
    line = f"{name}: {progress:.0%} {text}"
    page = f'<div {_LITERAL}><progress value="{progress}" max="1"></progress> {html.escape(line)}</div>'
    return {"text/plain": line, "text/html": page}
