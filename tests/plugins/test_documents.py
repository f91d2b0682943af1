"""PDF and DOCX give the text that a reader sees, or fail their own row."""

import gzip
import os
import signal
import sys
import threading
import zlib

import psutil
import pytest
from sample_documents import column, docx, paragraph, pdf, scan, text_run

from forge import Source, limits
from forge_plugins.formats import documents

COPY = "\nsteps: {copy: {value: text}}\nmax_failed_rows: 100"
READERS = {"pdf": documents.pdf_reader(), "docx": documents.docx_reader()}


@pytest.fixture
def text_of(write):
    def text_of(content):
        kind = "pdf" if content.startswith(b"%PDF") else "docx"
        return READERS[kind].text(Source(write(f"a.{kind}", content), "a"))

    return text_of


def errors(result):
    return {row["path"]: (row["_forge"]["error"] or {}).get("message") for row in result.rows}


def test_documents_are_read_alone_in_a_glob_and_in_files(run, write):
    write("d/a.PDF", pdf("One", "", "Two"))
    write("d/b.docx", docx(paragraph("Three")))
    write("d/c.txt", "Four\n")
    write("d/d.pdf.gz", gzip.compress(pdf("Five")))
    assert [row["copy"] for row in run("input: d/*" + COPY).rows] == ["One\n\nTwo", "Three", "Four\n", "Five"]
    assert [row["copy"] for row in run("input: d/b.docx" + COPY).rows] == ["Three"]
    assert [row["copy"] for row in run("files: {text: d/a.PDF}" + COPY).rows] == ["One\n\nTwo"]
    assert run("input: d/b.docx" + COPY).exit_code == 0


def test_a_bad_document_fails_its_own_row_with_the_cause(run, write, fake_server):
    good, word = pdf("Readable text " * 5), docx(paragraph("Readable"))
    stream = good.index(b"stream\n") + 30

    def stamped(canvas):
        scan(canvas)
        canvas.drawString(72, 20, "Scanned with a phone")

    bad = {
        "locked.pdf": (pdf("Secret", encrypt="password"), "encrypted"),
        "scan.pdf": (pdf(scan), "a scan"),
        "stamped.pdf": (pdf(stamped), "a scan"),
        "cover.pdf": (pdf("Cover sheet", scan, scan), "pages 2, 3 of 3"),
        "blank.pdf": (pdf(""), "no text"),
        "cut.pdf": (good[:-40], "cut off"),
        "update.pdf": (good + b"9 0 obj\n<<", "cut off"),
        "flipped.pdf": (good[:stream] + b"??" + good[stream + 2 :], "damaged"),
        "page.pdf": (b"<html>Sign in</html>", "not a PDF"),
        "empty.pdf": (b"", "empty"),
        "locked.docx": (b"\xd0\xcf\x11\xe0" + bytes(600), "encrypted"),
        "cut.docx": (word[:-30], "cut off"),
        "xml.docx": (docx("<w:p>"), "damaged"),
        "chunk.docx": (docx(paragraph("Start") + '<w:altChunk r:id="x"/>'), "another format"),
    }
    for name, (content, _) in bad.items():
        write(f"d/{name}", content)
    write("d/z.pdf", good)
    server = fake_server()
    result = run('input: d/*\nsteps: {answer: {prompt: "{{ text }}"}}', server)
    found = errors(result)
    assert (found.pop("d/z.pdf"), len(server.calls)) == (None, 1)
    assert result.exit_code not in (0, 2)
    for name, (_, cause) in bad.items():
        assert cause in found[f"d/{name}"].partition(": ")[2], name


def test_a_bad_document_in_files_stops_the_run(run, write):
    write("a.pdf", pdf(scan))
    result = run("files: {text: a.pdf}" + COPY)
    assert (result.exit_code, "a scan" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "source",
    [
        "input: a.pdf" + COPY,
        "input: '*.pdf'" + COPY,
        "files: {text: a.pdf}" + COPY,
        "steps: {copy: {read: a.pdf}}",
    ],
)
def test_a_scanned_page_fails_unless_it_is_allowed(run, write, source):
    write("a.pdf", pdf("One", scan, "Three"))
    result = run(source)
    assert "no readable text on page 2 of 3" in result.stderr
    assert not any(row["_forge"]["status"] == "ok" for row in result.rows)
    [row] = run(source + "\nallow_partial_documents: true").rows
    assert row["copy"] == "One\n\n[Page 2 has no readable text.]\n\nThree"


def test_damage_inside_ascii85_is_noticed(text_of, monkeypatch):
    monkeypatch.setattr("reportlab.rl_config.useA85", True)
    whole = pdf("\n".join(f"Line {number}" for number in range(40)))
    assert text_of(whole).endswith("Line 39")
    at = whole.index(b"~>") - 60
    with pytest.raises(Exception, match="damaged"):
        text_of(whole[:at] + b"!!!!!" + whole[at + 5 :])


def test_zeros_in_an_object_are_damage_and_in_a_string_are_not(text_of):
    whole = pdf("One", "Two")
    start = whole.index(b"/Contents ")
    with pytest.raises(Exception, match=f"damaged: the data at byte {start:,} was replaced by zeros"):
        text_of(whole[:start] + bytes(32) + whole[start + 32 :])
    assert text_of(whole + b"99 0 obj\n[(" + bytes(64) + b")]\nendobj\n%%EOF\n") == "One\n\nTwo"


def test_a_lost_page_fails_and_a_blank_one_does_not(text_of):
    def logo(canvas):
        canvas.scale(0.1, 0.1)
        scan(canvas)

    whole = pdf("One", "", logo, "Two")
    assert text_of(whole) == "One\n\nTwo"
    start, end = whole.rindex(b" 0 obj"), whole.rindex(b"endobj")
    with pytest.raises(Exception, match=r"damaged: the contents of .*4 are lost"):
        text_of(whole[:start] + bytes(end - start) + whole[end:])


@pytest.mark.parametrize(
    "job",
    [
        "input: {path: '*.pdf', where: \"'One' in text\"}\nsteps: {copy: {value: path}}",
        "input: {path: '*.pdf', unique: text}\nsteps: {copy: {value: path}}",
        "input: {path: '*.pdf', keep: [path, text]}\nsteps: {copy: {value: path}}",
        "input: {path: '*.pdf', group_by: text}\nsteps: {copy: {value: count}}",
        "input: '*.pdf'\nthen: [{steps: {copy: {value: text}}}]",
        "input: '*.pdf'\nthen: [{input: {group_by: []}, steps: {text: {value: 'rows[0].text'}}}]",
        "input: {path: '*.pdf', group_by: []}\n"
        "steps: {text: {value: \"rows | map(attribute='text') | join\"}}",
    ],
)
def test_a_glob_gives_text_wherever_it_is_named(run, write, job):
    write("a.pdf", pdf("One"))
    result = run(job)
    assert [row["text"] for row in result.rows] == ["One"], result.stderr


def test_a_missing_extra_is_named_before_any_row(run, write, monkeypatch):
    monkeypatch.setattr(documents, "find_spec", lambda name: None)
    write("a.pdf", pdf("One"))
    result = run("input: '*.pdf'" + COPY)
    assert (result.exit_code, "'documents' extra" in result.stderr) == (2, True)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a named pipe and a limit on memory")
class TestAParserThatGoesWrong:
    """Opening a named pipe hangs."""

    def test_a_hang_costs_one_document(self, tmp_path, text_of, monkeypatch):
        os.mkfifo(tmp_path / "hang.pdf")
        with monkeypatch.context() as patch, pytest.raises(Exception, match=r"limit of 0\.5 s"):
            patch.setattr(limits, "DOCUMENT_SECONDS", 0.5)
            READERS["pdf"].text(Source(tmp_path / "hang.pdf", "hang.pdf"))
        assert text_of(pdf("Next")) == "Next"

    def test_a_crash_costs_one_document(self, tmp_path, write):
        os.mkfifo(tmp_path / "hang.pdf")
        before, reader = set(psutil.Process().children()), documents.pdf_reader()
        good = Source(write("a.pdf", pdf("Next")), "a.pdf")
        reader.text(good)
        (child,) = set(psutil.Process().children()) - before
        threading.Timer(0.1, child.send_signal, [signal.SIGSEGV]).start()
        with pytest.raises(Exception, match="crashed"):
            reader.text(Source(tmp_path / "hang.pdf", "hang.pdf"))
        assert reader.text(good) == "Next"
        del reader
        assert set(psutil.Process().children()) <= before

    def test_a_document_past_the_memory_limit_costs_only_itself(self, text_of):
        with pytest.raises(Exception, match="more than 1,024 MB"):
            text_of(docx("<w:p/>" * 12_000_000))
        assert text_of(docx(paragraph("Next"))) == "Next"

    def test_a_text_past_the_limit_is_refused(self, text_of):
        with pytest.raises(Exception, match="larger than the limit of 32 MB"):
            text_of(docx(paragraph("x" * limits.MB) * 32))

    def test_a_stream_that_unpacks_too_far_is_refused(self, text_of):
        packer = zlib.compressobj(1)
        packed = b"".join(packer.compress(bytes(limits.MB)) for _ in range(257)) + packer.flush()
        bomb = b"99 0 obj\n<< /Filter /FlateDecode >>\nstream\n" + packed + b"\nendstream\nendobj\n%%EOF"
        with pytest.raises(Exception, match="unpacks to over 256 MB"):
            text_of(pdf("One") + bomb)


def test_pdf_columns_ligatures_and_hyphens(text_of):
    def page(canvas):
        column(
            canvas, 72, "The \ufb01rst \ufb02oor is sup-\nported by long-\nlived beams from Baden-\nBaden."
        )
        column(canvas, 320, "Oak is long-lived\nand cheap.")

    assert text_of(pdf(page)) == (
        "The first floor is supported by long-lived beams from Baden-Baden.\nOak is long-lived\nand cheap."
    )


def test_pdf_text_that_is_stored_out_of_order_is_put_in_its_place(text_of):
    def page(canvas):
        canvas.setFont("Vera", 10)
        canvas.drawString(330, 100, "Footer")
        column(canvas, 72, "Left one\nLeft two")
        column(canvas, 320, "Right one\nRight two")
        canvas.drawString(72, 740, "Header")

    assert text_of(pdf(page)) == "Header\nLeft one\nLeft two\nRight one\nRight two\nFooter"


def test_pages_that_a_browser_printed(browser_page, text_of):
    def printed(html):
        browser_page.set_content(html)
        return browser_page.pdf()

    prose = " ".join(f"The first office of floor {n} is efficient." for n in range(12))
    pages = {
        f'<p style="columns: 2; text-align: justify">{prose}': prose,
        '<p style="position: relative">One<p>Do <b style="position: relative">not</b> pay': "One Do not pay",
        "<p>It holds 10<sup>3</sup> m<sup>2</sup>.": "It holds 10³ m².",
        "<p dir=rtl>مرحبا بالعالم": "مرحبا بالعالم",
    }
    assert [" ".join(text_of(printed(html)).split()) for html in pages] == list(pages.values())

    start, _, end = printed(f"<p>{prose}<p><b>Payment is due within ninety days</b>").rpartition(
        b"/ToUnicode"
    )
    with pytest.raises(Exception, match="garbled"):
        text_of(start + b"/NoUnicode" + end)


def test_a_pdf_that_only_forbids_changes_is_read(text_of):
    from reportlab.lib.pdfencrypt import StandardEncryption

    assert text_of(pdf("Open", encrypt=StandardEncryption("", "owner", canModify=0))) == "Open"


def test_what_was_typed_into_a_pdf_form_is_read(text_of):
    def page(canvas):
        column(canvas, 72, "Town:\n\nName:")
        canvas.acroForm.textfield(name="town", value="Leeds", x=150, y=693, height=20)
        canvas.acroForm.textfield(name="name", value="A B", x=150, y=665, height=20)

    assert text_of(pdf(page)) == "Town: Leeds\nName: A B"


def test_docx_tracked_changes_are_accepted(text_of):
    body = (
        paragraph(
            "Pay ",
            "<w:del><w:r><w:delText>10</w:delText></w:r></w:del>",
            f"<w:ins>{text_run('20')}</w:ins>",
            f"<w:moveFrom>{text_run(' today')}</w:moveFrom>",
            text_run(" hidden", "<w:vanish/>"),
            style="<w:rPr><w:del/></w:rPr>",
        )
        + paragraph(" per m", text_run("2", '<w:vertAlign w:val="superscript"/>'))
        + paragraph(f"<w:moveTo>{text_run('today')}</w:moveTo>", "<w:r><w:instrText>DATE</w:instrText></w:r>")
    )
    assert text_of(docx(body)) == "Pay 20 per m²\n\ntoday"


def test_docx_tables_keep_their_place_and_columns(text_of):
    def row(*cells, style=""):
        return f"<w:tr><w:trPr>{style}</w:trPr>{''.join(f'<w:tc>{each}</w:tc>' for each in cells)}</w:tr>"

    rows = (
        row('<w:tcPr><w:gridSpan w:val="2"/></w:tcPr>' + paragraph("Item"), paragraph("Price"))
        + row(paragraph("Gone"), style="<w:del/>")
        + row(paragraph("Tea") + paragraph("green"), paragraph(), paragraph("3|4"))
    )
    body = f"{paragraph('Before')}<w:tbl>{rows}</w:tbl>"
    body += f"<w:sdt><w:sdtContent>{paragraph('After')}</w:sdtContent></w:sdt>"
    assert text_of(docx(body)) == "Before\n\n| Item |  | Price |\n| Tea green |  | 3\\|4 |\n\nAfter"


def test_docx_headers_notes_and_text_boxes_appear_once(text_of):
    box = f"<w:txbxContent>{paragraph('In a box')}</w:txbxContent>"
    twice = f"<mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback>"
    section = '<w:sectPr><w:headerReference w:type="default" r:id="header"/>'
    section += '<w:footerReference w:type="first" r:id="footer"/></w:sectPr>'
    body = paragraph(
        "A ",
        f"<w:r><mc:AlternateContent>{twice}</mc:AlternateContent></w:r>",
        "claim",
        '<w:r><w:footnoteReference w:id="7"/></w:r>',
        style=section,
    )
    notes = f'<w:footnote w:id="1">{paragraph("Unused")}</w:footnote>'
    notes += f'<w:footnote w:id="7">{paragraph("Source")}</w:footnote>'
    content = docx(body + section, header=paragraph("Draft"), footer=paragraph("Not shown"), footnotes=notes)
    assert text_of(content) == "Draft\n\nA claim[^1]\n\nIn a box\n\n[^1]: Source"


def test_docx_clauses_keep_their_numbers(text_of):
    levels = "".join(
        f'<w:lvl w:ilvl="{depth}"><w:start w:val="1"/><w:numFmt w:val="{style}"/>'
        f'<w:lvlText w:val="{text}"/></w:lvl>'
        for depth, (style, text) in enumerate(
            [("upperRoman", "%1."), ("lowerLetter", "%1(%2)"), ("bullet", "o")]
        )
    )
    uses = '<w:abstractNumId w:val="0"/>'
    numbering = (
        f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum><w:num w:numId="1">{uses}</w:num>'
        f'<w:num w:numId="2">{uses}'
        '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="9"/></w:lvlOverride></w:num>'
    )
    body = "".join(
        paragraph("x", style=f'<w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{name}"/></w:numPr>')
        for name, depth in [(1, 0), (1, 1), (1, 2), (1, 1), (1, 0), (1, 1), (2, 0), (2, 0)]
    )
    labels = text_of(docx(body, numbering=numbering)).split()[::2]
    assert labels == ["I.", "I(a)", "-", "I(b)", "II.", "II(a)", "IX.", "X."]


def test_docx_struck_text_is_marked(text_of):
    struck = (text_run(digit, "<w:strike/>") for digit in "10")
    assert text_of(docx(paragraph("Pay ", *struck, "20"))) == "Pay ~~10~~20"


def test_a_glob_passes_over_the_lock_of_an_open_document(run, write):
    write("d/a.docx", docx(paragraph("One")))
    write("d/~$a.docx", bytes(162))
    assert [row["copy"] for row in run("input: d/*.docx" + COPY).rows] == ["One"]
