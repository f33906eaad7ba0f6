"""Layout analysis and font encodings of PDF files."""

import re
import textwrap

import pytest
from data_support import write_file
from hypothesis import given
from hypothesis import strategies as st
from reader_support import (
    build_pdf,
    get_read_error,
    read_texts,
)
from support import ROOT

from tinygpt.data.readers.document_formats.pdf import convert_to_logical_order
from tinygpt.data.warnings import WarningKind, WarningLog

FIXTURES = ROOT / "tests/fixtures/documents"


@pytest.mark.parametrize("producer", ["libreoffice", "chromium"])
def test_a_persian_pdf_yields_its_source_text(producer):
    assert read_texts(str(FIXTURES / f"persian-{producer}.pdf")) == [(FIXTURES / "persian.txt").read_text()]


def test_pdf_lines_are_joined_across_columns_and_pages_without_page_numbers():
    full = "these words fill a line to the very edge"
    lines = [full, "a wonderful and well-known tale, so won-", "derful that all of it is now quite well-", "known."]
    lines += [full] * 5 + ["  so an indent starts the next paragraph", full, "and ends."]
    pages = [
        [
            (50 + 260 * (index // 2), 50 + 12 * (index % 2), text)
            for index, text in enumerate(lines[4 * page : 4 * page + 4])
        ]
        + [(290, 780, f"Page {page + 1}")]
        for page in range(3)
    ]
    pages[2] = [(50, 50 + 12 * index, text) for index, text in enumerate(lines[8:])] + pages[2][-1:]
    assert read_texts(write_file("a.pdf", build_pdf(*pages)), documents="paragraph") == [
        f"{full} a wonderful and well-known tale, so wonderful that all of it is now quite well-known.",
        " ".join([full] * 5),
        f"so an indent starts the next paragraph {full} and ends.",
    ]


@given(st.lists(st.sampled_from(["کتاب", "سلام،", "۱۴۰۲", "3.5", "لا"]), max_size=8))
def test_right_to_left_lines_are_reversed_except_for_numbers(words):
    words = ["در", *words, "با", "New York", "رفت."]
    visual_text = " ".join(word if word[0] in "۱3N" else word[::-1] for word in reversed(words))
    assert "".join(convert_to_logical_order(list(visual_text), is_rtl=True)) == " ".join(words)


def test_presentation_forms_and_mirrored_brackets_are_normalized():
    visual_text = "\ufe96\ufed3\ufead (\ufee1\ufefc\ufeb3) \ufe8e\ufe91"
    names = "".join(f"/uni{ord(character):04X}" for character in visual_text)
    source = build_pdf([(50, 50, "abcdefghijkl"[: len(visual_text)])], encoding=f"<</Differences[97{names}]>>")
    assert read_texts(write_file("a.pdf", source)) == ["با (سلام) رفت\n"]


PROSE = (
    "The keeper climbed the stairs before dawn. She trimmed the lamp and wrote down the weather. Nothing had changed "
    "since Monday. A small boat passed the rocks with its sails folded, and nobody waved. Later the wind turned north. "
    "She counted the barrels twice and found one missing. The supply ship would come within three weeks."
)


def layout_lines(lines):
    return [(50, 50 + 12 * index, text) for index, text in enumerate(lines)]


@pytest.mark.parametrize(
    "content",
    [
        "(on) Tj 4 Tc (e) Tj 0 Tc (mor) Tj 4 Tc (e) Tj 0 Tc (word) Tj",
        "(on) Tj 4 Tc (em) Tj 0 Tc 28 0 Td (or) Tj 4 Tc (e) Tj 0 Tc (word) Tj",
        "3 Tc (one more word) Tj",
        "(one ) Tj 3 Tc (more) Tj 0 Tc ( word) Tj",
    ],
)
def test_character_spacing_divides_words_but_not_spaced_letters(content):
    assert read_texts(write_file("a.pdf", build_pdf(content))) == ["one more word\n"]


@pytest.mark.parametrize("width", [20, 26, 32])
def test_a_narrow_column_of_prose_is_one_paragraph(width):
    assert read_texts(write_file("a.pdf", build_pdf(layout_lines(textwrap.wrap(PROSE, width))))) == [f"{PROSE}\n"]


@pytest.mark.parametrize(
    "lines",
    [
        ["The lamp is lit. The night", "Is long. The sea is white", "And all the boats are gone"] * 3,
        ["two cups of flour", "one cup of sugar", "three small eggs"] * 3,
    ],
)
def test_verse_and_lists_keep_their_lines(lines):
    assert read_texts(write_file("a.pdf", build_pdf(layout_lines(lines))), documents="line") == lines


@pytest.mark.parametrize("is_rtl", [False, True])
def test_table_rows_are_separate_lines_with_cells_in_reading_order(is_rtl):
    rows = [["نام کتاب", "شهر", "سال"], ["باران", "شهر دور", "1315"], ["12", "34", "1348"], ["دریا", "رشت", "1363"]]
    letters = sorted(set("".join(map("".join, rows))) - set(" 0123456789"))
    to_codes = str.maketrans("".join(letters), "abcdefghijklmnopqrstuvwxyz"[: len(letters)])
    cells = []
    for row_index, row in enumerate(rows):
        for column_index, text in enumerate(row):
            codes = text.translate(to_codes)
            x = 500 - 200 * column_index - 6 * len(text) if is_rtl else 50 + 200 * column_index
            cells.append((x, 50 + 12 * row_index, codes[::-1] if is_rtl and not text.isdigit() else codes))
    names = "".join(f"/uni{ord(letter):04X}" for letter in letters)
    encoding = f"<</BaseEncoding/WinAnsiEncoding/Differences[97{names}]>>" if is_rtl else "/WinAnsiEncoding"
    expected = ["\t".join(row) if is_rtl else "\t".join(row).translate(to_codes) for row in rows]
    assert read_texts(write_file("a.pdf", build_pdf(cells, encoding=encoding)), documents="line") == expected


def write_composite_font_pdf(mapping):
    """Write PROSE as glyph indices (code point - 29). `mapping` gives each character's text; None omits the map."""
    entries = [f"<{ord(key) - 29:04X}> <{text.encode('utf-16-be').hex()}>" for key, text in (mapping or {}).items()]
    to_unicode = (
        "begincmap 1 begincodespacerange <0000> <FFFF> endcodespacerange "
        f"{len(entries)} beginbfchar {' '.join(entries)} endbfchar endcmap"
    )
    system = "/CIDSystemInfo<</Registry(Adobe)/Ordering(Identity)/Supplement 0>>"
    descendant = f"<</Type/Font/Subtype/CIDFontType2/BaseFont/Mono/DW 600{system}>>"
    font = f"/Subtype/Type0/Encoding/Identity-H/DescendantFonts[{descendant}]"
    if mapping is not None:
        font += "/ToUnicode {}"
    codes = "".join(f"{ord(character) - 29:04X}" for character in PROSE)
    return write_file("a.pdf", build_pdf(f"<{codes}> Tj", font=font, to_unicode=to_unicode))


def test_a_broken_to_unicode_map_is_rejected_or_reported():
    correct = {character: character for character in PROSE}
    warnings = WarningLog()
    assert read_texts(write_composite_font_pdf(correct), warnings=warnings) == [f"{PROSE}\n"] and not warnings.counts

    private_use = {character: chr(0xE000 + ord(character)) for character in PROSE}
    for mapping in (None, {}, {" ": " ", "e": "e"}, private_use, dict.fromkeys(PROSE, "\ufffd")):
        assert re.search("ToUnicode.*OCR", get_read_error(write_composite_font_pdf(mapping)))

    read_texts(write_composite_font_pdf({key: key for key in correct if key != "M"}), warnings=warnings)
    assert warnings.format_messages() == [
        "1 PDF glyphs skipped (their font has a missing or broken ToUnicode map): a.pdf"
    ]

    for offset in (3, 0x7F):
        wrong_letters = {key: chr(ord(key) + offset) for key in correct if key.isalpha()}
        read_texts(write_composite_font_pdf(correct | wrong_letters), warnings=(warnings := WarningLog()))
        assert warnings.get_count(WarningKind.PDF_GARBLED_TEXT) == 1
