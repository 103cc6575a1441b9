"""A panel of bars for each workload, as SVG."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from statistics import median

COLUMNS, PANEL_WIDTH, MARGIN, TOP = 3, 290, 20, 70
LABEL_WIDTH, BAR_WIDTH, ROW = 122, 125, 24
STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#1f2328}.title{font-weight:600}"
    ".note{fill:#59636e;font-size:12px}.ours{fill:#2563eb}.theirs{fill:#b6bfca}"
    "line{stroke:#1f2328}"
)
KEY = "Bars are medians, and lines ranges."


@dataclass(frozen=True)
class Panel:
    title: str
    rates: dict[str, list[float]]  # by server


def draw(title: str, panels: Sequence[Panel]) -> str:
    """On its own background, so that it reads the same on a dark page."""
    panel_height = 42 + ROW * max((len(panel.rates) for panel in panels), default=0)
    width = 2 * MARGIN + COLUMNS * PANEL_WIDTH
    height = TOP + panel_height * -(-len(panels) // COLUMNS)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'width="{width}" role="img">',
        f"<title>{escape(title)}</title><style>{STYLE}</style>",
        f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>',
        _text(MARGIN, 28, title, "title"),
        _text(MARGIN, 47, KEY, "note"),
    ]
    for place, panel in enumerate(panels):
        row, column = divmod(place, COLUMNS)
        x, y = MARGIN + column * PANEL_WIDTH, TOP + row * panel_height
        lines += [f'<g transform="translate({x} {y})">', *_panel(panel), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def _panel(panel: Panel) -> Iterator[str]:
    def x(rate: float) -> float:
        return round(LABEL_WIDTH + BAR_WIDTH * rate / most, 1)

    most = max(map(max, panel.rates.values()))
    yield _text(0, 12, panel.title, "title")
    for place, (server, rates) in enumerate(panel.rates.items()):
        y, style = 22 + place * ROW, "ours" if server.startswith("lorafleet") else "theirs"
        length = round(x(median(rates)) - LABEL_WIDTH, 1)
        yield _text(0, y + 13, server)
        yield f'<rect class="{style}" x="{LABEL_WIDTH}" y="{y}" width="{length}" height="18"/>'
        yield f'<line x1="{x(min(rates))}" x2="{x(max(rates))}" y1="{y + 9}" y2="{y + 9}"/>'
        yield _text(x(max(rates)) + 6, y + 13, f"{median(rates):,.0f}")


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text class="{style}" x="{x:g}" y="{y:g}">{escape(text)}</text>'
