"""What openpyxl does not tell of a sheet that it reads a row at a time. It comes from the sheet's XML (ECMA-376)."""

import posixpath
import zipfile
from collections import defaultdict
from xml.etree import ElementTree

import attrs
from openpyxl.utils.cell import coordinate_to_tuple
from openpyxl.worksheet.cell_range import CellRange


@attrs.define
class SheetFacts:
    """Rows and columns count from 1."""

    last_formula: int = 0  # its column
    hidden_rows: set[int] = attrs.Factory(set)
    # By row, the columns whose formula has no saved result.
    unsaved: defaultdict[int, list[int]] = attrs.Factory(lambda: defaultdict(list))
    # By their first row, the merged cells that span several rows: the first column, and the last row.
    merged: defaultdict[int, list[tuple[int, int]]] = attrs.Factory(lambda: defaultdict(list))


def read_facts(archive: zipfile.ZipFile, title: str) -> SheetFacts:
    facts, number = SheetFacts(), 0
    with archive.open(_path_of_sheet(archive, title)) as xml:
        for _, element in ElementTree.iterparse(xml):
            if element.tag.endswith("}row"):
                number = int(float(element.get("r") or number + 1))
                _note_row(facts, number, element)
                element.clear()
            elif element.tag.endswith("}mergeCell"):
                area = CellRange(element.attrib["ref"])
                if area.max_row > area.min_row:
                    facts.merged[area.min_row].append((area.min_col, area.max_row))
    return facts


def _note_row(facts: SheetFacts, number: int, row: ElementTree.Element) -> None:
    if row.get("hidden") in ("1", "true"):
        facts.hidden_rows.add(number)
    namespace, column = row.tag.removesuffix("row"), 0
    for cell in row:
        column = coordinate_to_tuple(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
        if cell.find(f"{namespace}f") is not None:
            facts.last_formula = max(facts.last_formula, column)
            result = cell.findtext(f"{namespace}v")
            if result is None or (result == "" and cell.get("t") != "str"):  # a result may be the empty text
                facts.unsaved[number].append(column)


def _path_of_sheet(archive: zipfile.ZipFile, title: str) -> str:
    book = next(path for _, kind, path in _links(archive, "") if kind.endswith("/officeDocument"))
    sheets = ElementTree.fromstring(archive.read(book)).iterfind(".//{*}sheet")
    sheet = next(each for each in sheets if each.get("name") == title)
    wanted = next(value for name, value in sheet.items() if name.endswith("}id"))
    return next(path for link, _, path in _links(archive, book) if link == wanted)


def _links(archive: zipfile.ZipFile, part: str) -> list[tuple[str, str, str]]:
    """The id, type and path of each part that this one refers to. The archive itself is the part with no name."""
    folder, name = posixpath.split(part)
    links = ElementTree.fromstring(archive.read(posixpath.join(folder, "_rels", f"{name}.rels")))
    return [
        (link.attrib["Id"], link.attrib["Type"], posixpath.normpath(posixpath.join(folder, target)).lstrip("/"))
        for link in links
        if (target := link.get("Target"))
    ]
