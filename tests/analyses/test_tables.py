"""Users' names stay text in every kind of table."""

import pytest

from bbp.analyses.tables.formats import Table, render, text_table


def lines(layout, *cells):
    return "".join(render([Table(["name"], [[cell] for cell in cells], left=1)], layout)).splitlines()


@pytest.mark.parametrize("layout", ["text", "markdown", "latex"])
def test_names_that_look_like_numbers_stay_as_they_are(layout):
    names = ["007", "1e5", "1.10", "1,000", "nan"]
    cells = [line.strip(" |\\") for line in lines(layout, *names)]
    assert [cell for cell in cells if cell in names] == names


@pytest.mark.parametrize(
    ("name", "text", "markdown", "latex"),
    [
        ("a|b", "a|b", r"a\|b", r"a\textbar{}b"),
        ("a_b%", "a_b%", "a_b%", r"a\_b\%"),
        ("<b>", "<b>", r"\<b\>", r"\textless{}b\textgreater{}"),
        ("[a]", "[a]", "[a]", "{}[a]"),
        ("*", "*", r"\*", "{}*"),
        ("é模", "é模", "é模", r"\'{e}(U+6A21)"),
        ("a\x1b[1mb", r"a\x1b[1mb", r"a\\x1b[1mb", "a [1mb"),
        ("\x01", r"\x01", r"\\x01", ""),  # which tabulate would take for a rule between two rows
    ],
)
def test_markup_and_control_characters_are_escaped(name, text, markdown, latex):
    assert lines("text", name)[-1] == text
    assert lines("markdown", name)[-1].strip("| ") == markdown
    assert lines("latex", name)[-4].removesuffix(r"\\").strip() == latex


def test_a_line_break_stays_within_its_cell():
    assert lines("markdown", "a\n# b")[-1].strip("| ") == "a # b"
    assert text_table(["n", "name"], [["1", "a\nb"], ["2", ""]], left=2).splitlines() == [
        "n  name",
        "1  a",
        "   b",
        "2",
    ]


def test_labels_are_aligned_to_the_left_and_numbers_to_the_right():
    assert text_table(["run", "KL"], [["a", "0.25"], ["long", "1"]], left=1) == "run     KL\na     0.25\nlong     1"
    assert text_table(["run", "KL"], []) == "run  KL"
