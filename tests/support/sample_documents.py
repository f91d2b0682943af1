"""Small PDF and DOCX files, made on the spot."""

import io
import zipfile
from pathlib import Path

import reportlab
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import pdfmetrics, ttfonts
from reportlab.pdfgen.canvas import Canvas

reportlab.rl_config.useA85 = False
pdfmetrics.registerFont(ttfonts.TTFont("Vera", Path(reportlab.__file__).parent / "fonts" / "Vera.ttf"))
_OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006"
_PACKAGE = "http://schemas.openxmlformats.org/package/2006"
_SPACES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006" '
    f'xmlns:r="{_OFFICE}/relationships" xmlns:m="{_OFFICE}/math"'
)


def pdf(*pages, **options):
    """A page is its text, or a function that draws it."""
    canvas = Canvas(file := io.BytesIO(), invariant=True, **options)
    for page in pages:
        if callable(page):
            page(canvas)
        else:
            column(canvas, 72, page)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def column(canvas, left, text):
    canvas.setFont("Vera", 10)
    for number, line in enumerate(text.splitlines()):
        canvas.drawString(left, 700 - 14 * number, line)


def scan(canvas):
    canvas.drawImage(ImageReader(Image.new("L", (20, 20), 200)), 0, 0, 595, 842)


def text_run(text, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*content, style=""):
    runs = (each if each.startswith("<") else text_run(each) for each in content)
    return f"<w:p><w:pPr>{style}</w:pPr>{''.join(runs)}</w:p>"


def docx(body, **parts):
    """Each other part is named by its kind, such as `footnotes`, which is also the id of the link to it."""

    def links(**targets):
        each = (
            f'<Relationship Id="{kind}" Type="{_OFFICE}/relationships/{kind}" Target="{target}"/>'
            for kind, target in targets.items()
        )
        return f'<Relationships xmlns="{_PACKAGE}/relationships">{"".join(each)}</Relationships>'

    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        default = '<Default Extension="xml" ContentType="application/xml"/>'
        archive.writestr("[Content_Types].xml", f'<Types xmlns="{_PACKAGE}/content-types">{default}</Types>')
        archive.writestr("_rels/.rels", links(officeDocument="word/document.xml"))
        archive.writestr("word/_rels/document.xml.rels", links(**{kind: f"{kind}.xml" for kind in parts}))
        for kind, content in {"document": f"<w:body>{body}</w:body>", **parts}.items():
            archive.writestr(f"word/{kind}.xml", f"<w:{kind} {_SPACES}>{content}</w:{kind}>")
    return file.getvalue()
