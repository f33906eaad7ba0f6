"""Layout analysis of a PDF: groups positioned glyphs into lines in reading order, and lines into paragraphs.

Existing extractors reverse the digits, words or ligatures of Persian and Arabic, and drop ZWNJ.
"""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, pairwise, product
from statistics import median

lazy import playa

from tinygpt.data.readers.document_formats.pdf_encoding import FontChecker, is_garbled
from tinygpt.data.readers.documents import DocumentFile
from tinygpt.data.warnings import UnreadableFileError, WarningKind, WarningLog

# Lengths are in ems: multiples of the font size.
WORD_GAP = 0.15
MIN_INDENT = 0.8
MAX_INDENT = 5
MAX_BASELINE_SHIFT = 0.6  # between consecutive glyphs of one line
MAX_OVERPRINT_OFFSET = 0.05  # between the copies of a glyph that is drawn twice to simulate bold
MIN_LINE_SPACING = 0.8
HEADER_GAP = 1.5
MIN_PROSE_COLUMN_WIDTH = 20  # lines narrower than this are verse or a list, unless their sentences show prose
PARAGRAPH_SPACING = 1.2  # times the regular line spacing
CELL_GAP = 1.5  # a wider gap divides table cells, as does one above both MIN_CELL_GAP and CELL_GAP_SPACES
MIN_CELL_GAP = 0.8
CELL_GAP_SPACES = 2.5  # times the line's narrowest space
MIN_LETTER_SPACED_GLYPHS = 4  # character spacing on fewer consecutive glyphs is a space between words
MAX_FONT_SIZE_CHANGE = 0.15  # relative; a larger change between two lines ends the paragraph
MAX_HEADER_SIZE_RATIO = 1.1  # to the body's font size; a larger line is a heading
MIN_HEADER_PAGE_COUNT = 3
WORD_WIDTH_MARGIN = 1.3  # a word's width is estimated from its character count
OCR_REMEDY = "Replace its text layer with an OCR program, such as `ocrmypdf --force-ocr`."

_INNER_SENTENCE_END = re.compile(r"[^\W\d]{3}[.!?؟][\"”»]? \w|。\w")
_PRESENTATION_FORMS = re.compile("[\ufb00-\ufdf9\ufe70-\ufefc]+")
_CONTROLS = re.compile("[\0-\x08\x0e-\x1f\ud800-\udfff\ufeff]")
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff]")
_NO_SPACE_AFTER = re.compile(r"([^\s-][-‐–—]|[\xad\u200c\u3000-\u30ff\u4e00-\u9fff\uff00-\uffef])$")
# Maps the relevant Unicode bidirectional classes to one letter each, for the patterns below. Others are neutral.
_BIDI_CLASSES = {"L": "L", "R": "R", "AL": "R", "EN": "9", "AN": "9", "CS": ",", "ET": "%"}
_LEFT_TO_RIGHT_RUN = re.compile(r"9*L(?:[^R]*[L9])?|9+(?:,9+)*%?")
_RIGHT_TO_LEFT_RUN = re.compile(r"R(?:[^L]*R)?")
_MIRRORED = str.maketrans("()[]{}«»", ")(][}{»«")


@dataclass
class Glyph:
    text: str
    left: float
    right: float
    baseline: float
    size: float
    spacing: float = field(default=0, kw_only=True)  # the character spacing (Tc) after `right`
    font: FontChecker | None = field(default=None, kw_only=True)  # None if the PDF states the text (ActualText)


@dataclass
class Line(Glyph):
    """`left` and `right` are negated in a right-to-left line, so that every line starts at `left`."""

    page: int
    cell_gaps: list[tuple[float, float]]
    cells: list[str] = field(default_factory=list)
    is_table_row: bool = False


def extract_pdf_text(document: DocumentFile, warnings: WarningLog) -> str:
    logging.getLogger("playa").setLevel(logging.CRITICAL)  # it logs every format violation that it tolerates
    pages = []
    counts = Counter[str]()
    try:
        with playa.Document(document.content) as pdf:
            for page_index, page in enumerate(pdf.pages):
                pages.append(_group_into_lines(_extract_mapped_glyphs(page, counts), page_index))
    except playa.exceptions.PDFEncryptionError as error:
        raise UnreadableFileError("password-protected", "Save a copy with no password.") from error
    if not pages:
        raise ValueError("it has no pages")
    if counts["unmapped"] > counts["mapped"]:
        raise UnreadableFileError("a PDF whose fonts have a missing or broken ToUnicode map", OCR_REMEDY)
    if counts["unmapped"]:
        warnings.add(WarningKind.PDF_UNMAPPED_GLYPH, counts["unmapped"])
    pages = _remove_page_headers(pages, warnings)  # this also removes a scanner app's watermark
    if empty_page_count := pages.count([]):
        warnings.add(WarningKind.PDF_EMPTY_PAGE, empty_page_count)
    lines = [line for page in pages for line in page]
    if not lines:
        raise UnreadableFileError("a scan, with no text", "Add the text with an OCR program, such as OCRmyPDF.")
    text = _join_into_paragraphs(lines)
    if counts["guessed"] or is_garbled(text):
        warnings.add(WarningKind.PDF_GARBLED_TEXT)
    return text


def _extract_mapped_glyphs(page: playa.Page, counts: Counter[str]) -> list[Glyph]:
    """Return the glyphs outside broken fonts. `counts` adds up the mapped, unmapped and guessed glyphs."""
    glyphs = list(_extract_glyphs(page))
    for font in {glyph.font for glyph in glyphs if glyph.font}:
        unmapped_count = font.glyph_count if font.is_broken else font.unmapped_count
        counts.update(unmapped=unmapped_count, mapped=font.glyph_count - unmapped_count)
        if font.has_no_map and not font.is_broken:
            counts["guessed"] += font.glyph_count
    counts["mapped"] += sum(glyph.font is None for glyph in glyphs)
    return [glyph for glyph in glyphs if not (glyph.font and glyph.font.is_broken)]


def _extract_glyphs(page: playa.Page) -> Iterator[Glyph]:
    """Yield the glyphs in drawing order. Positions are measured along the text, which may be rotated."""
    get_font_checker = cache(FontChecker)
    for _, group in groupby(page.texts, lambda run: id(_find_actual_text_span(run))):
        glyphs = []
        for run in group:
            span = _find_actual_text_span(run)
            size = run.size
            angle = math.pi / 2 if run.font.vertical else math.atan2(run.matrix[1], run.matrix[0])
            cos, sin = math.cos(angle), math.sin(angle)
            font = None if span else get_font_checker(run.font)
            for glyph in run:
                x, y = glyph.origin
                left = x * cos + y * sin
                baseline = y * cos - x * sin
                width, spacing = _measure_glyph(glyph)
                text = font.check_glyph(glyph.text) if font else ""
                glyphs.append(Glyph(text, left, left + width, baseline, size, spacing=spacing, font=font))
        if span and glyphs:
            widest = max(glyphs, key=lambda glyph: glyph.right - glyph.left)
            text = playa.utils.decode_text(playa.pdftypes.str_value(span.props["ActualText"]))
            left = min(glyph.left for glyph in glyphs)
            right = left if text == "\u200c" else max(glyph.right for glyph in glyphs)
            glyphs = [Glyph(text, left, right, widest.baseline, widest.size)]
        for extracted in glyphs:
            letters = _PRESENTATION_FORMS.sub(lambda forms: unicodedata.normalize("NFKC", forms[0]), extracted.text)
            extracted.text = " " if letters.isspace() else _CONTROLS.sub("", letters)
            yield extracted


def _measure_glyph(glyph: playa.content.GlyphObject) -> tuple[float, float]:
    """Return the glyph's width and character spacing in device space. `glyph.displacement` is their sum."""
    if glyph.font.vertical or not glyph.gstate.fontsize:
        return math.hypot(*glyph.displacement), 0
    scale = math.hypot(*glyph.matrix[:2])
    return scale * abs(glyph.font.hdisp(glyph.cid)), scale * glyph.gstate.charspace / glyph.gstate.fontsize


def _find_actual_text_span(run: playa.content.TextObject) -> playa.content.MarkedContent | None:
    """Return the enclosing span that states its own text. ZWNJ is recorded only there: it is drawn as a space."""
    return next((span for span in run.mcstack if "ActualText" in span.props), None)


def _group_into_lines(glyphs: list[Glyph], page: int) -> list[Line]:
    rows: list[list[Glyph]] = []
    marks = ""
    for glyph in glyphs:
        last = rows[-1][-1] if rows else None
        if glyph.left == glyph.right and _RIGHT_TO_LEFT.match(glyph.text):
            marks = glyph.text + marks  # a vowel sign, or half a ligature, drawn before the letter that it follows
        elif last and glyph.left == glyph.right and unicodedata.category(glyph.text[:1] or " ") == "Mn":
            last.text += glyph.text
        else:
            glyph.text += marks
            marks = ""
            if last and abs(glyph.baseline - last.baseline) < MAX_BASELINE_SHIFT * max(glyph.size, last.size):
                rows[-1].append(glyph)
            else:
                rows.append([glyph])
    page_classes = _get_bidi_classes([glyph.text for glyph in glyphs])
    is_page_rtl = page_classes.count("R") > page_classes.count("L")
    lines = [_build_line(row, page, is_page_rtl) for row in rows if any(glyph.text.strip() for glyph in row)]
    _mark_table_rows(lines)
    if is_page_rtl and _has_mirrored_brackets("\n".join(line.text for line in lines)):
        for line in lines:
            if _RIGHT_TO_LEFT.search(line.text):
                line.text = line.text.translate(_MIRRORED)
    return lines


def _build_line(row: list[Glyph], page: int, is_page_rtl: bool) -> Line:
    row.sort(key=lambda glyph: glyph.left + glyph.right)
    _absorb_letter_spacing(row)
    fragments = [row[0].text]
    right_edge = row[0].right
    visible_glyphs = [glyph for glyph in row if glyph.text.strip()]
    cell_gaps = _find_cell_gaps(visible_glyphs)
    cell_starts = {end for _, end in cell_gaps}
    for previous, glyph in pairwise(row):
        if glyph.text == previous.text and abs(glyph.left - previous.left) < MAX_OVERPRINT_OFFSET * glyph.size:
            continue
        if glyph.left in cell_starts:
            fragments.append("\t")
        if glyph.left - right_edge > WORD_GAP * glyph.size:
            fragments.append(" ")
        fragments.append(glyph.text)
        right_edge = max(right_edge, glyph.right)
    fragments = [fragment for fragment in fragments if fragment]
    classes = _get_bidi_classes(fragments)
    is_rtl = "R" in classes and (is_page_rtl or classes.count("R") > classes.count("L"))
    left, right = visible_glyphs[0].left, visible_glyphs[-1].right
    middle = visible_glyphs[len(visible_glyphs) // 2]
    if is_rtl:
        left, right = -right, -left
    line = Line(_join_fragments(fragments, is_rtl), left, right, middle.baseline, middle.size, page, cell_gaps)
    if cell_gaps:
        cells = [list(cell) for is_gap, cell in groupby(fragments, lambda fragment: fragment == "\t") if not is_gap]
        if is_rtl or is_page_rtl:
            cells.reverse()
        line.cells = [_join_fragments(cell, is_rtl) for cell in cells]
    return line


def _join_fragments(fragments: list[str], is_rtl: bool) -> str:
    return " ".join("".join(convert_to_logical_order(fragments, is_rtl)).split())


def _absorb_letter_spacing(row: list[Glyph]) -> None:
    """Add the character spacing (Tc) to the glyphs' widths where it spaces out letters, and does not divide words."""
    for spacing, group in groupby(row, lambda glyph: glyph.spacing):
        glyphs = list(group)
        if spacing > 0 and (len(glyphs) >= MIN_LETTER_SPACED_GLYPHS or len(glyphs) == len(row)):
            for glyph in glyphs:
                glyph.right += min(spacing, glyph.size)


def _find_cell_gaps(glyphs: list[Glyph]) -> list[tuple[float, float]]:
    """Return the (start, end) of each gap that is too wide to be a space between words."""
    size = glyphs[len(glyphs) // 2].size
    gaps = [(first.right, second.left) for first, second in pairwise(glyphs)]
    space_width = min((end - start for start, end in gaps if end - start > WORD_GAP * size), default=0)
    threshold = min(max(CELL_GAP_SPACES * space_width, MIN_CELL_GAP * size), CELL_GAP * size)
    return [(start, end) for start, end in gaps if end - start > threshold]


def _mark_table_rows(lines: list[Line]) -> None:
    """Mark consecutive lines whose cell gaps overlap as table rows, and join their cells with tabs."""
    for first, second in pairwise(lines):
        gap_pairs = product(first.cell_gaps, second.cell_gaps)
        if any(start < other_end and other_start < end for (start, end), (other_start, other_end) in gap_pairs):
            for line in (first, second):
                line.is_table_row = True
                line.text = "\t".join(line.cells)


def _get_bidi_classes(fragments: list[str]) -> str:
    return "".join(_BIDI_CLASSES.get(unicodedata.bidirectional(fragment[:1] or " "), " ") for fragment in fragments)


def convert_to_logical_order(fragments: list[str], is_rtl: bool) -> list[str]:
    """Reorder `fragments` from visual to logical order. Numbers and Latin words stay left-to-right."""
    ordered = list(fragments)
    for run in (_LEFT_TO_RIGHT_RUN if is_rtl else _RIGHT_TO_LEFT_RUN).finditer(_get_bidi_classes(fragments)):
        part = fragments[run.start() : run.end()]
        ordered[run.start() : run.end()] = part[::-1] if is_rtl else convert_to_logical_order(part, is_rtl=True)
    return ordered[::-1] if is_rtl else ordered


def _has_mirrored_brackets(text: str) -> bool:
    """Return whether the PDF records each bracket as it is drawn, which mirrors the typed one in right-to-left text."""
    return len(re.findall(r"\s[)\]»]\w", text)) > len(re.findall(r"\s[(\[«]\w", text))


def _remove_page_headers(pages: list[list[Line]], warnings: WarningLog) -> list[list[Line]]:
    """Remove isolated first and last lines that are not headings, and recur on other pages except for their digits."""
    body_size = median([line.size for page in pages for line in page] or [0])
    candidates: dict[tuple[str, int], list[Line]] = {}
    for page in pages:
        sorted_lines = sorted(page, key=lambda line: line.baseline)
        for line in sorted_lines[:1] + sorted_lines[1:][-1:]:
            is_isolated = all(
                other is line or abs(other.baseline - line.baseline) > HEADER_GAP * line.size for other in page
            )
            if is_isolated and (line.size <= MAX_HEADER_SIZE_RATIO * body_size or line.text.isdigit()):
                candidates.setdefault((re.sub(r"\d+", "0", line.text), round(line.baseline)), []).append(line)
    header_ids = {id(line) for copies in candidates.values() if len(copies) >= MIN_HEADER_PAGE_COUNT for line in copies}
    if header_ids:
        warnings.add(WarningKind.PDF_PAGE_HEADER, len(header_ids))
    return [[line for line in page if id(line) not in header_ids] for page in pages]


def _join_into_paragraphs(lines: list[Line]) -> str:
    steps = [_measure_line_spacing(line, next_line) for line, next_line in pairwise(lines)]
    downward_steps = sorted(step for step in steps if step > MIN_LINE_SPACING)
    regular_step = downward_steps[len(downward_steps) // 10] if downward_steps else 1  # the 10th percentile
    paragraph_step = PARAGRAPH_SPACING * regular_step
    has_spaced_paragraphs = sum(step > paragraph_step for step in steps) > len(steps) / 20
    parts = [lines[0].text]
    for index, ((line, next_line), step) in enumerate(zip(pairwise(lines), steps, strict=True)):
        is_indented = step > 0 and _is_indented(next_line, line, lines[index + 2 : index + 3])
        if is_indented or step > paragraph_step or abs(line.size - next_line.size) > MAX_FONT_SIZE_CHANGE * line.size:
            gap = "\n\n"
        elif next_line.is_table_row or not _was_wrapped(lines, index):
            gap = "\n" if has_spaced_paragraphs and step > 0 else "\n\n"
        else:
            gap = "\0" if _NO_SPACE_AFTER.search(line.text) or re.match(r"—\S", next_line.text) else " "
        parts += [gap, next_line.text]
    return _dehyphenate("".join(parts)) + "\n"


def _measure_line_spacing(line: Line, next_line: Line) -> float:
    """Return the distance between the baselines in ems, or 0 across a page break."""
    if line.page != next_line.page:
        return 0
    return (next_line.baseline - line.baseline) / (next_line.size or 1)


def _was_wrapped(lines: list[Line], index: int) -> bool:
    """Return whether the first word of the next line did not fit on `lines[index]`."""
    line, next_line = lines[index], lines[index + 1]
    if "....." in line.text.replace(" ", ""):  # an entry in a table of contents fills its line
        return False
    column = _select_column(lines, index, radius=8)
    left = min(other.left for other in column)
    right = max(other.right for other in column)
    word_width = (next_line.right - next_line.left) * (len(next_line.text.split(" ")[0]) + 1) / len(next_line.text)
    is_full = line.right + WORD_WIDTH_MARGIN * word_width + line.size > right
    if right - left > MIN_PROSE_COLUMN_WIDTH * line.size:
        return is_full
    # Widths vary widely in a narrow column, so an unfinished sentence also continues the paragraph.
    is_continued = is_full or next_line.text[0].islower()
    return is_continued and _is_prose(_select_column(lines, index, radius=20))


def _select_column(lines: list[Line], index: int, radius: int) -> list[Line]:
    """Return the lines within `radius` of `index` that overlap `lines[index]` horizontally."""
    line = lines[index]
    nearby = lines[max(0, index - radius) : index + radius + 1]
    return [other for other in nearby if other.left < line.right and line.left < other.right] or [line]


def _is_prose(column: list[Line]) -> bool:
    """In wrapped prose, sentences end inside lines. In verse and lists, they end with lines, or each is capitalized."""
    inner_count = sum(bool(_INNER_SENTENCE_END.search(line.text)) for line in column)
    final_count = sum(line.text[-1] in ".!?؟。" for line in column)
    capitalized_count = sum(line.text[0].isupper() for line in column)
    return inner_count >= max(2, final_count / 2) and capitalized_count < 0.8 * len(column)


def _is_indented(line: Line, previous: Line, next_lines: list[Line]) -> bool:
    """Return whether a line of prose is indented relative to both neighbors, unlike a list item's second line."""
    is_prose = bool(next_lines) and line.right - line.left > MIN_PROSE_COLUMN_WIDTH * line.size
    return is_prose and all(
        MIN_INDENT < (line.left - other.left) / (line.size or 1) < MAX_INDENT for other in (previous, *next_lines)
    )


def _dehyphenate(text: str) -> str:
    """Join lines at NUL. A hyphen before NUL is kept or removed according to the word's spelling elsewhere."""
    hyphenated_word = re.compile(r"\b([^\W\d]+)[-‐]\0([^\W\d]+)")
    words = set(re.findall(r"[\w-]+", hyphenated_word.sub(" ", text).lower()))
    pairs = hyphenated_word.findall(text.lower())
    is_hyphenated = sum(start + end in words for start, end in pairs) > len(pairs) / 3

    def join_word(match: re.Match[str]) -> str:
        joined, compound = match[1] + match[2], f"{match[1]}-{match[2]}"
        is_single_word = joined.lower() in words or (is_hyphenated and match[2].islower())
        return joined if is_single_word and compound.lower() not in words else compound

    return hyphenated_word.sub(join_word, text).replace("\xad", "").replace("\0", "")
