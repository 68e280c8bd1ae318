from xml.etree import ElementTree

import neuropil as nl
from neuropil import layers

NAME = '<b onclick="x">R&D</b>'


def small_net(name=NAME):
    net = nl.Net()
    layers.lstm(net.add_input(name, 3, sequence=True), 2, name="cells")
    return net


def test_a_net_is_a_diagram_with_a_box_for_each_ensemble_and_a_line_for_each_connection():
    picture = ElementTree.fromstring(small_net(NAME + "\0")._repr_svg_())
    labels = [text.text for text in picture.findall("{*}text")]
    assert len(labels) == 4
    assert labels[0] == NAME + r"\x00 (3,) at each step"
    lines = picture.findall("{*}path")
    assert [line.findtext("{*}title") for line in lines] == [None, "delay 1", None, None]
    assert ElementTree.fromstring(nl.Net()._repr_svg_()).findall("{*}text") == []


def test_a_model_is_its_summary_table():
    model = nl.Model(small_net(), device="reference")
    table = ElementTree.fromstring(model._repr_html_())
    rows = [[cell.text for cell in row] for row in table.iter("tr")]
    assert rows[1] == [NAME, "input", "(3,) at each step", "0"]
    assert [" ".join(row).split() for row in rows] == [
        line.split() for line in model.summary().splitlines()
    ]
