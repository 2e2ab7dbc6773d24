"""Elements, which escape all their text; and the style that every view shares."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

Content = Element | str
Corners = tuple[float, float, float, float]
"""A rectangle's left, top, width and height."""

_STYLE = """
.daskmap{font:13px/1.45 system-ui,sans-serif;max-width:1100px;overflow-x:auto;font-variant-numeric:tabular-nums}
.daskmap div.daskmap-title{font-weight:600;font-size:14px;margin:4px 0}
.daskmap div.daskmap-heading{font-weight:600;margin:14px 0 4px}
.daskmap .daskmap-note{opacity:.75;font-weight:400}
.daskmap .daskmap-row{display:flex;flex-wrap:wrap;gap:8px 22px;align-items:flex-start}
.daskmap .daskmap-figure{max-width:150px;overflow-wrap:anywhere;font-size:12px}
.daskmap.daskmap table{border-collapse:collapse;margin:4px 0;table-layout:auto;color:inherit;font-size:12px}
.daskmap.daskmap table tr{background:none;border-bottom:1px solid #8884}
.daskmap.daskmap table :is(td,th){padding:2px 8px;text-align:right;white-space:nowrap;max-width:none}
.daskmap.daskmap table .daskmap-left{text-align:left;white-space:normal;overflow-wrap:anywhere}
.daskmap.daskmap svg{display:block;max-width:100%;height:auto;margin:3px 0 6px}
.daskmap svg text{fill:currentColor;font:11px system-ui,sans-serif}
.daskmap .daskmap-key{display:inline-block;width:10px;height:10px;margin:0 4px 0 0;border-radius:2px}
""".replace("\n", "")


def tag(name: str, *contents: Content, kind: str = "", **attributes: object) -> Element:
    """`kind` is a class of the style above. An underscore in an attribute's name stands for a hyphen."""
    element = Element(name, {key.replace("_", "-"): _spelt(value) for key, value in attributes.items()})
    if kind:
        element.set("class", f"daskmap-{kind}")
    for each in contents:
        if not isinstance(each, str):
            element.append(each)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + each
        else:
            element.text = (element.text or "") + each
    return element


def _spelt(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def note(text: str) -> Element:
    return tag("div", text, kind="note")


def section(heading: str, *contents: Content) -> Element:
    return tag("div", tag("div", heading, kind="heading"), *contents)


def row(*contents: Content) -> Element:
    return tag("div", *contents, kind="row")


def legend(entries: Iterable[tuple[str, str]]) -> Element:
    """Of colours and their meanings."""
    return row(*(tag("span", tag("span", kind="key", style=f"background:{each}"), text) for each, text in entries))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> Element:
    def line(name: str, cells: Sequence[str]) -> Element:
        return tag("tr", *(tag(name, cell, kind="left" * (n in left)) for n, cell in enumerate(cells)))

    head = [tag("thead", line("th", headings))] * bool(headings)
    return tag("table", *head, tag("tbody", *(line("td", each) for each in rows)))


def picture(label: str, width: float, height: float, *shapes: Element) -> Element:
    size = {"width": round(width), "height": round(height), "viewBox": f"0 0 {round(width)} {round(height)}"}
    return tag("svg", *shapes, kind="", role="img", aria_label=label, **size)


def label(text: str, x: float, y: float, anchor: str = "start") -> Element:
    return tag("text", text, x=round(x), y=round(y), text_anchor=anchor)


def boxes(corners: Iterable[Corners], **attributes: object) -> Element:
    """Rectangles, in one short element."""
    steps = (f"M{x:.4g} {y:.4g}h{width:.3g}v{height:.3g}h-{width:.3g}z" for x, y, width, height in corners)
    return tag("path", kind="", d="".join(steps), **attributes)


def view(title: str, *contents: Content) -> str:
    whole = tag("div", tag("style", _STYLE), tag("div", title, kind="title"), *contents)
    whole.set("class", "daskmap tex2jax_ignore mathjax_ignore")  # A $ in a name starts no formula.
    return tostring(whole, "unicode", method="html")


def document(fragment: str) -> str:
    """A view as a page of its own."""
    head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>daskmap</title>'
    return f"<!doctype html>\n<html lang=en><head>{head}</head><body>{fragment}</body></html>\n"
