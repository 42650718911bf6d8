"""Progress and curves that update in a notebook's cell. It is plain HTML, so it needs no widgets."""

from collections.abc import Mapping, Sequence
from html import escape

_WIDTH, _HEIGHT, _MARGIN = 200, 60, 3


class Cell:
    def __init__(self) -> None:
        from IPython.display import display

        self._handle = display({"text/plain": "Compiling..."}, raw=True, display_id=True)

    def show(self, headline: str, done: float, curves: Mapping[str, tuple[str, Sequence[float]]]) -> None:
        """`curves` has each metric's latest value as text, and its history."""
        panels = "".join(_panel(name, *curve) for name, curve in curves.items())
        html = (
            f'<div style="font-family:monospace">{escape(headline)}</div>'
            f'<progress value="{min(done, 1):.3f}" style="width:{3 * _WIDTH}px;max-width:100%"></progress>'
            f'<div style="display:flex;flex-wrap:wrap;gap:12px">{panels}</div>'
        )
        self._handle.update({"text/html": html, "text/plain": headline}, raw=True)


def _panel(name: str, latest: str, history: Sequence[float]) -> str:
    low, span, room = min(history), max(history) - min(history) or 1, _HEIGHT - 2 * _MARGIN
    points = " ".join(
        f"{_WIDTH * place / max(len(history) - 1, 1):.1f},{_MARGIN + room * (1 - (value - low) / span):.1f}"
        for place, value in enumerate(history)
    )
    return (
        f'<div>{escape(name)} <b>{latest}</b><br><svg width="{_WIDTH}" height="{_HEIGHT}" style="background:#8881">'
        f'<polyline points="{points}" fill="none" stroke="#1f8acb" stroke-width="2"/></svg></div>'
    )
