"""The comparison as bars. It brings its own background, so it reads on any page."""

from collections.abc import Iterator

from bench.contenders import CONTENDERS
from bench.figure import spell
from bench.parts import comparison
from bench.report.tables import Comparison

PANELS = {
    comparison.PRIVATE: "less",
    comparison.RESIDENT: "less",
    comparison.CPU: "less",
    comparison.THROUGHPUT: "more",
    comparison.NETWORK: "less",
    comparison.LOST: "less",
    comparison.DISK_ONLINE: "less",
    comparison.DISK_OFFLINE: "less",
}
PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, LINE, MARGIN = 430, 180, 160, 22, 16
STYLE = """
text { font: 13px sans-serif; fill: #1f2328 } .title { font-weight: bold }
.page { fill: #fff } .peer { fill: #8c959f } .ampgate { fill: #0b7a55 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .peer { fill: #6e7681 } .ampgate { fill: #3fcf8e }
}
"""


def panel(what: str, results: Comparison) -> Iterator[str]:
    values = {name: figures[what].value for name, figures in results.items() if what in figures}
    yield f'<text class="title" y="14">{what} ({PANELS[what]} is better)</text>'
    for line, (name, value) in enumerate(values.items(), 1):
        width, top = BAR_WIDTH * value / (max(values.values()) or 1), LINE * line
        kind = "ampgate" if name == "ampgate" else "peer"
        yield f'<text y="{top + 14}">{CONTENDERS[name].title}</text>'
        place = f'x="{LABEL_WIDTH}" y="{top + 2}" width="{width:.1f}" height="15"'
        yield f'<rect class="{kind}" {place}/>'
        yield f'<text x="{LABEL_WIDTH + width + 6:.0f}" y="{top + 14}">{spell(value)}</text>'


def svg(results: Comparison) -> str:
    panel_height = LINE * (len(results) + 2)
    width, height = 2 * PANEL_WIDTH + MARGIN, len(PANELS) // 2 * panel_height + MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img">',
        f"<title>ampgate beside its peers</title><style>{STYLE}</style>",
        f'<rect class="page" width="{width}" height="{height}" rx="6"/>',
    ]
    for at, what in enumerate(PANELS):
        left, top = MARGIN + at % 2 * PANEL_WIDTH, MARGIN + at // 2 * panel_height
        lines += [f'<g transform="translate({left} {top})">', *panel(what, results), "</g>"]
    return "\n".join([*lines, "</svg>\n"])
