"""A net as an SVG picture, for notebooks.

Each ensemble has a row of its own. Connections that skip rows arc on the right, and those with a
delay on the left, so that no line crosses a box.
"""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from neuropil.language.ensemble import Connection, Ensemble

_ROW, _BOX, _LETTER, _MARGIN = 46, 26, 7.4, 70
_INK, _INPUT, _NEURONS, _OUTPUT = "#555", "#eee", "#dbe9f6", "#fde8c8"


def diagram(ensembles: Sequence[Ensemble], output: Ensemble | None) -> str:
    labels = [_label(ensemble) for ensemble in ensembles]
    box = round(_LETTER * max(map(len, labels), default=0)) + 20
    width, height = box + 2 * _MARGIN, _ROW * max(len(labels), 1)
    picture = Element("svg", xmlns="http://www.w3.org/2000/svg")
    _set(picture, width=width, height=height, viewBox=f"0 0 {width} {height}")
    _set(picture, font_family="monospace", font_size=12, text_anchor="middle")
    _add(picture, "rect", width=width, height=height, fill="white")
    tip = _add(picture, "marker", id="tip", markerWidth=7, markerHeight=6, refX=7, refY=3)
    _set(tip, orient="auto")
    _add(tip, "path", d="M0 0L7 3L0 6z", fill=_INK)

    middles = {ensemble: _ROW * row + _ROW // 2 for row, ensemble in enumerate(ensembles)}
    for ensemble, label in zip(ensembles, labels, strict=True):
        middle = middles[ensemble]
        for connection in ensemble.connections:
            _arrow(picture, connection, middles[connection.source], middle, box)
        fill = _INPUT if ensemble._definition is None else _NEURONS
        shape = _add(picture, "rect", x=_MARGIN, y=middle - _BOX // 2, width=box, height=_BOX, rx=5)
        _set(shape, fill=_OUTPUT if ensemble is output else fill, stroke=_INK)
        _add(picture, "text", x=width // 2, y=middle + 4).text = label
    return tostring(picture, encoding="unicode")


def _label(ensemble: Ensemble) -> str:
    # XML has no way to hold a control character.
    name = "".join(c if c.isprintable() else repr(c)[1:-1] for c in ensemble.name)
    return f"{name} {ensemble.shape}" + " at each step" * ensemble.sequence


def _arrow(picture: Element, connection: Connection, start: int, end: int, box: int) -> None:
    if end - start == _ROW and not connection.recurrent:
        path = f"M{_MARGIN + box // 2} {start + _BOX // 2}V{end - _BOX // 2}"
    else:
        reach = min(20 + abs(end - start) // 5, _MARGIN + 15)
        side, far = (0, -reach) if connection.recurrent else (box, box + reach)
        side, far, start, end = side + _MARGIN, far + _MARGIN, start + 6, end - 6
        path = f"M{side} {start}C{far} {start} {far} {end} {side} {end}"
    line = _add(picture, "path", d=path, fill="none", stroke=_INK, marker_end="url(#tip)")
    if connection.recurrent:
        _set(line, stroke_dasharray="4 3")
        _add(line, "title").text = f"delay {connection._delay}"


def _add(parent: Element, tag: str, **attributes: object) -> Element:
    _set(child := SubElement(parent, tag), **attributes)
    return child


def _set(element: Element, **attributes: object) -> None:
    element.attrib.update({key.replace("_", "-"): str(value) for key, value in attributes.items()})
