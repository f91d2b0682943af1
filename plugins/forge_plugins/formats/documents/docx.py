"""The text of a Word document, as Word shows it with all changes accepted.

python-docx opens the package. Its own `text` leaves out tracked insertions, notes and text boxes, so the
paragraphs are gathered here. Names are matched without their namespace, which differs in "Strict" files.
"""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from docx.opc.package import OpcPackage
from lxml import etree

from forge import limits
from forge_plugins.formats.documents.messages import RAISED, ParseResult, Unreadable
from forge_plugins.formats.documents.numbering import Element, Numbering, attribute, value_at

_OFFICE_97 = b"\xd0\xcf\x11\xe0"
_LEFT_OUT = {"del", "moveFrom", "pPr", "rPr", "sdtPr", "rt"}
_STRUCK = ("{*}rPr/{*}strike", "{*}rPr/{*}dstrike")
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_EQUATION_PARTS = {"num": "({})/", "den": "({})", "sup": "^({})", "sub": "_({})", "rad": "√({})"}
_PAGE_PICTURE = 15 * 20 * 360_000**2
"""The area of a picture that may be a scanned page: 15 by 20 cm, in Word's units."""
_PICTURE_NOTE = "[A page-sized picture has no readable text.]"


def read(path: Path) -> ParseResult:
    _check_archive(path)
    document = _Document(path)
    body = document.body()
    if not body.replace(_PICTURE_NOTE, "").strip():
        is_scan = document.has_pictures
        raise Unreadable(
            "it is a scan, with pictures and no text; run OCR on it" if is_scan else "it has no text"
        )
    parts = [*document.margins("header"), body, *document.notes(), *document.margins("footer")]
    count = body.count(_PICTURE_NOTE)
    lack = f"it has {count} page-sized picture{'s' * (count > 1)}, which may be scanned"
    return ParseResult("\n\n".join(parts), lack if count else None)


def _check_archive(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(4)
        if start == _OFFICE_97:
            raise Unreadable("it is encrypted, or an old .doc file; save it as .docx without a password")
    if not start.startswith(b"PK"):
        raise Unreadable("it is not a DOCX file, whatever its name says")
    if not zipfile.is_zipfile(path):
        raise Unreadable("it is damaged: the file is cut off")
    with zipfile.ZipFile(path) as archive:
        if sum(each.file_size for each in archive.infolist()) > limits.UNPACKED_BYTES:
            raise Unreadable(f"it unpacks to over {limits.UNPACKED_BYTES // limits.MB} MB")


def _name(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def _is_on(element: Element, path: str) -> bool:
    return element.find(path) is not None and value_at(element, path) not in ("0", "false", "off")


def _parsed(xml: bytes) -> Element:
    try:
        root = etree.fromstring(xml, etree.XMLParser(resolve_entities=False, huge_tree=True))
    except etree.XMLSyntaxError as error:
        if error.code == etree.ErrorTypes.ERR_NO_MEMORY:
            raise MemoryError from None
        raise
    if root.getroottree().docinfo.doctype:
        raise Unreadable("it is damaged: it declares a DOCTYPE, which Word forbids")
    return root


def _inside(element: Element, *names: str) -> Iterator[Element]:
    """The nearest elements of these names, through wrappers such as content controls."""
    for child in element:
        if _name(child) in names:
            yield child
        elif _name(child) == "AlternateContent":
            yield from _inside(_chosen(child), *names)
        elif _name(child) not in _LEFT_OUT:
            yield from _inside(child, *names)


def _chosen(alternatives: Element) -> Element:
    """Word writes a text box twice, for new programs and for old ones."""
    return next((each for each in alternatives if each.find(".//{*}t") is not None), alternatives[0])


class _Document:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            links = OpcPackage.open(file).rels.values()
        main = next((each.target_part for each in links if each.reltype.endswith("/officeDocument")), None)
        if main is None or _name(root := _parsed(main.blob)) != "document":
            raise Unreadable("it is not a DOCX file, whatever its name says")
        self._root, self._links = root, main.rels
        self._numbering = Numbering(self._part("numbering"), self._part("styles"))
        self._cited: dict[tuple[str, str | None], int] = {}
        self.has_pictures = any(each.reltype.endswith("/image") for each in self._links.values())

    def body(self) -> str:
        return self._blocks(self._root)

    def margins(self, kind: str) -> list[str]:
        """Each different header or footer that some page shows."""
        has_even = _is_on(self._part("settings"), "{*}evenAndOddHeaders")
        texts = []
        for reference in self._root.iterfind(f".//{{*}}sectPr/{{*}}{kind}Reference"):
            shown = {"first": _is_on(reference.getparent(), "{*}titlePg"), "even": has_even}
            if shown.get(attribute(reference, "type") or "", True):
                texts.append(self._blocks(_parsed(self._links[attribute(reference, "id")].target_part.blob)))
        return list(dict.fromkeys(filter(None, texts)))

    def notes(self) -> list[str]:
        """The footnotes and endnotes that the body cites."""
        kinds = ("footnote", "endnote")
        notes = {(kind, attribute(note, "id")): note for kind in kinds for note in self._part(f"{kind}s")}
        if not self._cited.keys() <= notes.keys():
            raise Unreadable("it is damaged: a footnote is missing")
        return [f"[^{number}]: {self._blocks(notes[key])}" for key, number in list(self._cited.items())]

    def _part(self, kind: str) -> Element:
        found = (each for each in self._links.values() if each.reltype.endswith(f"/{kind}"))
        return next((_parsed(each.target_part.blob) for each in found), etree.Element("absent"))

    def _blocks(self, element: Element, between: str = "\n\n") -> str:
        texts, carried = [], ""
        for block in _inside(element, "p", "tbl", "altChunk"):
            if _name(block) == "altChunk":
                raise Unreadable("part of it is in another format; open it in Word and save it again")
            if _name(block) == "tbl":
                texts += [carried, self._table(block)]
                carried = ""
                continue
            boxes: list[str] = []
            carried += self._inline(block, boxes)
            # A paragraph whose end was deleted runs on into the next.
            if not any(
                block.find(f"{{*}}pPr/{{*}}rPr/{{*}}{each}") is not None for each in ("del", "moveFrom")
            ):
                label = self._numbering.label(block)
                texts.append(label + carried if carried.strip() else "")
                carried = ""
            texts += boxes
        return between.join(filter(None, map(str.strip, [*texts, carried])))

    def _table(self, table: Element) -> str:
        lines = []
        for row in _inside(table, "tr"):
            if row.find("{*}trPr/{*}del") is None:
                cells = [""] * _count(row, "{*}trPr/{*}gridBefore", 0)
                for cell in _inside(row, "tc"):
                    cells.append(re.sub(r"\s+", " ", self._blocks(cell, " ")).replace("|", "\\|"))
                    cells += [""] * (_count(cell, "{*}tcPr/{*}gridSpan", 1) - 1)
                if any(cells):
                    lines.append(f"| {' | '.join(cells)} |")
        return "\n".join(lines)

    def _inline(self, element: Element, boxes: list[str]) -> str:
        """A text box is not part of the sentence that it is anchored in, so it goes to `boxes`."""
        name = _name(element)
        if name in _LEFT_OUT or (name == "r" and _is_on(element, "{*}rPr/{*}vanish")):
            return ""
        if name == "t":
            is_raised = value_at(element.getparent(), "{*}rPr/{*}vertAlign") == "superscript"
            text: str = element.text or ""
            if text.strip() and any(_is_on(element.getparent(), each) for each in _STRUCK):
                text = f"~~{text}~~"
            return text.translate(RAISED) if is_raised else text
        if name in _CHARACTERS:
            return _CHARACTERS[name]
        if name == "sym":
            return chr(int(attribute(element, "char") or "FFFD", 16))
        if name in ("footnoteReference", "endnoteReference"):
            key = name.removesuffix("Reference"), attribute(element, "id")
            return f"[^{self._cited.setdefault(key, len(self._cited) + 1)}]"
        if name == "txbxContent":
            boxes.append(self._blocks(element))
            return ""
        if name == "AlternateContent":
            return self._inline(_chosen(element), boxes)
        if name in ("inline", "anchor") and not _is_backdrop(element) and _is_page_picture(element):
            boxes.append(_PICTURE_NOTE)
        text = "".join([self._inline(child, boxes) for child in element])
        if name == "p":
            text = re.sub("(?<!~)~~~~(?!~)", "", text)  # Word splits a passage into runs at will.
        return _EQUATION_PARTS.get(name, "{}").format(text) if text else ""


def _count(element: Element, path: str, default: int) -> int:
    return min(int(value_at(element, path) or default), 64)  # Word allows 63 columns.


def _is_backdrop(drawing: Element) -> bool:
    return drawing.get("behindDoc") in ("1", "true")


def _is_page_picture(drawing: Element) -> bool:
    size = drawing.find("{*}extent")
    if size is None or drawing.find(".//{*}pic") is None:
        return False
    return int(size.get("cx", 0)) * int(size.get("cy", 0)) >= _PAGE_PICTURE
