"""Markdown tables, which read well in a terminal too."""

from bench.contenders import CONTENDERS
from bench.figure import Figure, spell
from bench.parts.comparison import HEADLINES, RATIOS

# For each contender, its figures by what they are.
Comparison = dict[str, dict[str, Figure]]


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def verdict(figure: Figure) -> str:
    return f"{figure.target} **missed**".lstrip() if figure.is_missed else figure.target


def of_part(figures: list[Figure]) -> str:
    rows = ([it.what, spell(it.value), verdict(it)] for it in figures if it.is_shown)
    return table([["", "Measured", "Target"], *rows])


def of_comparison(results: Comparison) -> str:
    ours = results.get("ampgate", {})

    def cell(name: str, what: str) -> str:
        figure, base = results[name].get(what), ours.get(what)
        if figure is None:
            return ""
        if base and base is not figure and what in HEADLINES and base.value and figure.value:
            return (
                f"{spell(figure.value)} ({spell(figure.value / base.value)}\N{MULTIPLICATION SIGN})"
            )
        return spell(figure.value)

    rows = [["", "Target", *(CONTENDERS[name].title for name in results)]]
    shown = dict.fromkeys(
        it.what for each in results.values() for it in each.values() if it.is_shown
    )
    # Each ratio follows the row that it is made of.
    plain = [it for it in shown if it not in RATIOS.values()]
    ordered = [it for each in plain for it in (each, RATIOS.get(each, "")) if it in shown]
    for what in ordered:
        target = verdict(ours[what]) if what in ours else ""
        rows.append([what, target, *(cell(name, what) for name in results)])
    return table(rows)
