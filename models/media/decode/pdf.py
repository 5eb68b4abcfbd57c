"""PDFs, through PDFium, which runs none of their scripts. Runs in the decoder process."""

import contextlib
import math
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from ..source import Page, Source, UnreadableError

HEAD, TAIL = 1024, 4096  # the bytes within which readers look for a PDF's first and last marks
PIXELS_PER_POINT = 150 / 72
SHORTEST_EDGE, LONGEST_EDGE, MOST_PIXELS = 1024, 4096, 2048 * 2048  # the edges are a page's longer side
LETTER = (612, 792)
PAGE_CHARACTERS = 50_000
SOFT_HYPHEN = "\x02"  # as PDFium marks a word that is broken at the end of a line


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    import pypdfium2  # late, since most decoders never meet a PDF

    try:
        document = pypdfium2.PdfDocument(path)
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise UnreadableError("it is locked with a password. Save a copy without one") from None
        if error.err_code == pypdfium2.raw.FPDF_ERR_SECURITY:
            raise UnreadableError("it is locked with a certificate or DRM. Save a copy without that") from None
        raise UnreadableError("it is a damaged PDF, or has no pages") from None
    with contextlib.closing(document):
        yield document


def probe(path: Path) -> Source | None:
    """Gives None if the file is no PDF. No page is looked at."""
    with path.open("rb") as file:
        if b"%PDF-" not in file.read(HEAD):
            return None
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL))
        has_end = b"%%EOF" in file.read()
    from pypdfium2 import raw

    with _open(path) as document:
        # PDFium pieces together what is left of such a file, and would draw the lost pages blank.
        if not has_end and not raw.FPDF_DocumentHasValidCrossReferenceTable(document):
            raise UnreadableError("it is a damaged PDF, whose end is cut off")
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            raise UnreadableError("it is an XFA form, whose pages only Adobe's reader draws. Print it to a PDF there")
        return Source(*LETTER, "pdfium", page_count=len(document), embedded_files=document.count_attachments())


def pages(path: Path, numbers: list[int]) -> Iterator[Page]:
    """Gives pages with the upright size at which each is best read. A damaged one is refused only if it is drawn."""
    from pypdfium2 import PdfiumError

    with _open(path) as document:
        for number in numbers:
            try:
                width, height = document.get_page_size(number - 1)
            except PdfiumError:
                width, height = LETTER
            if not 0 < width * height < math.inf:
                width, height = LETTER
            scale = max(PIXELS_PER_POINT, SHORTEST_EDGE / max(width, height))
            scale = min(scale, LONGEST_EDGE / max(width, height), math.sqrt(MOST_PIXELS / (width * height)))
            yield Page(number - 1, max(1, round(width * scale)), max(1, round(height * scale)), number)


def texts(path: Path, numbers: list[int]) -> Iterator[str]:
    """Gives each page's text layer. A scan's is empty, and so is a damaged page's."""
    from pypdfium2 import PdfiumError

    with _open(path) as document:
        for number in numbers:
            text = ""
            with contextlib.suppress(PdfiumError), contextlib.closing(document[number - 1]) as page:
                text = page.get_textpage().get_text_bounded()[:PAGE_CHARACTERS]
            yield unicodedata.normalize("NFKC", text.replace(SOFT_HYPHEN, ""))


def read(path: Path, source: Source, size: tuple[int, int]) -> Iterator[Image.Image]:
    """The source's first page, drawn at just that size, since resizing would blur small print."""
    from pypdfium2 import PdfBitmap, PdfiumError, raw

    with _open(path) as document:
        document.init_forms()
        try:
            page = document[source.pages[0].frame]
        except PdfiumError:
            raise UnreadableError("its page {number} is damaged", number=source.pages[0].number) from None
        bitmap = PdfBitmap.new_native(*size, raw.FPDFBitmap_BGRx)
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
        drawing = (bitmap, page, 0, 0, *size, 0, raw.FPDF_ANNOT)
        raw.FPDF_RenderPageBitmap(*drawing)
        if document.formenv:
            raw.FPDF_FFLDraw(document.formenv, *drawing)
        yield bitmap.to_pil().convert("RGB")
