"""Builds HTML and SVG elements, which escape all their text, and holds the style that every view shares."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

Content = Element | str
Rectangle = tuple[float, float, float, float]
"""Its left, top, width and height, in pixels."""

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
    """Return an element. `kind` is a class of the style above. An underscore in an attribute stands for a hyphen."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), _format_attribute(value))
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


def _format_attribute(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def note(text: str) -> Element:
    """Return a line of fainter text."""
    return tag("div", text, kind="note")


def section(heading: str, *contents: Content) -> Element:
    """Return the contents under a heading."""
    return tag("div", tag("div", heading, kind="heading"), *contents)


def row(*contents: Content) -> Element:
    """Return the contents side by side. They wrap on a narrow page."""
    return tag("div", *contents, kind="row")


def legend(entries: Iterable[tuple[str, str]]) -> Element:
    """Return a row of swatches, from pairs of a colour and its meaning."""
    items = []
    for colour, meaning in entries:
        swatch = tag("span", kind="key", style=f"background:{colour}")
        items.append(tag("span", swatch, meaning))
    return row(*items)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> Element:
    """Return a table. The columns whose numbers are in `left` are aligned left, and the others right."""

    def table_row(cell_tag: str, texts: Sequence[str]) -> Element:
        cells = (tag(cell_tag, text, kind="left" if n in left else "") for n, text in enumerate(texts))
        return tag("tr", *cells)

    body = tag("tbody", *(table_row("td", each) for each in rows))
    if not headings:
        return tag("table", body)
    return tag("table", tag("thead", table_row("th", headings)), body)


def picture(description: str, width: float, height: float, *shapes: Element) -> Element:
    """Return an SVG picture of the shapes. Screen readers give the description in its place."""
    width = round(width)
    height = round(height)
    size = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    return tag("svg", *shapes, kind="", role="img", aria_label=description, **size)


def label(text: str, x: float, y: float, anchor: str = "start") -> Element:
    """Return text for a picture. `anchor` says whether its start, middle or end is at `x`."""
    return tag("text", text, x=round(x), y=round(y), text_anchor=anchor)


def rectangles(areas: Iterable[Rectangle], **attributes: object) -> Element:
    """Return rectangles as one path, which is far shorter than an element for each."""
    steps = (f"M{x:.4g} {y:.4g}h{width:.3g}v{height:.3g}h-{width:.3g}z" for x, y, width, height in areas)
    return tag("path", kind="", d="".join(steps), **attributes)


def view(title: str, *contents: Content) -> str:
    """Return the HTML of a whole view, with its style and its title."""
    root = tag("div", tag("style", _STYLE), tag("div", title, kind="title"), *contents)
    root.set("class", "daskmap tex2jax_ignore mathjax_ignore")  # A $ in a name starts no formula.
    return tostring(root, "unicode", method="html")


def document(fragment: str) -> str:
    """Return a view as a page of its own."""
    head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>daskmap</title>'
    return f"<!doctype html>\n<html lang=en><head>{head}</head><body>{fragment}</body></html>\n"
