"""A reply's Markdown: it runs nothing, and leaves a model's notation as it was meant."""

import re
import time
from html import unescape
from html.parser import HTMLParser

import pytest

from forge.chat.markdown import html_of


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4",
        "a*b*c and x**2 + y**2",
        "(a+b)*(c+d)*e, π*r*r and 2**3**2",
        "2 * 3 * 4 and 2*-3*4",
        "src/**/*.py, src/*/tests/*.py and **/*.js",
        "__init__.py and __name__",
        r"C:\Users\_me\.config",
        r"C:\Program Files\_old_\*.txt and C:\tmp\*.log",
        r"\\server\share\$x\[1]",
        r"%APPDATA%\_x, .\_build and src\_a\b",
        r"match \d+\.\d+ or \{",
        r"\( x \) and \[ a_1 * b_{2}*c \\ \{ \]",
        r"$a^*b^*$ and $$\{x\}_1 + \{y\}_2$$",
        "$5 and $10",
    ],
)
def test_notation_is_shown_as_written(text):
    assert unescape(re.sub("</?(p|code)>", "", html_of(text))) == f"{text}\n"


@pytest.mark.parametrize(
    ("markdown", "html"),
    [
        ("**注意：**这是重点", "<b>注意：</b>这是重点"),  # noqa: RUF001
        ("これは**「重要」**です", "これは<b>「重要」</b>です"),
        ("**중요(필수)**입니다", "<b>중요(필수)</b>입니다"),
        ("*a*, _b_, **c**(d), ***e***", "<em>a</em>, <em>b</em>, <b>c</b>(d), <em><b>e</b></em>"),
        ("**2*3*4** is **24**", "<b>2*3*4</b> is <b>24</b>"),
        (
            "**A**pple, un**believ**able, **yes**/**no**",
            "<b>A</b>pple, un<b>believ</b>able, <b>yes</b>/<b>no</b>",
        ),
        ("**$5** or **$10**", "<b>$5</b> or <b>$10</b>"),
        ("**C:\\dir\\** and **/usr/**.", "<b>C:\\dir\\</b> and <b>/usr/</b>."),
        (r"\*not\* snake\_case 1\. \$5", "*not* snake_case 1. $5"),
        (r"`\(a\)` and $HOME or `$x`", r"<code>\(a\)</code> and $HOME or <code>$x</code>"),
    ],
)
def test_markup_is_still_markup(markdown, html):
    assert html_of(markdown).replace("strong>", "b>") == f"<p>{html}</p>\n"


@pytest.mark.parametrize("ends", [("\\[", "\\]"), ("$$", "$$"), ("\\begin{align*}", "\\end{align*}")])
@pytest.mark.parametrize("lead", ["", "1. "])
def test_a_formulas_lines_make_no_list_or_heading(ends, lead):
    formula = "{}\na \\\\\n- b\n=\nc\n{}\n".format(*ends)
    html = html_of(f"{lead}So:\n{formula}**Done**".replace("\n", "\n" + " " * len(lead)))
    assert f'<code class="language-tex">{formula}</code>' in html
    assert "<strong>Done" in html


@pytest.mark.parametrize("mark", ["\\(", "\\[\n", "$a ", "\\_", "a*", "*重", "\\begin{a}\n"])
def test_marks_that_never_close_take_no_great_time(mark):
    started = time.process_time()
    html_of(mark * (30_000 // len(mark)))
    assert time.process_time() - started < 5


@pytest.mark.parametrize(
    ("markdown", "tags"),
    [
        ("<script>alert(1)</script> <img src=x onerror=alert(1)>", ["p"]),
        ("![a](https://example.test/a.png)", ["p", "a"]),
        ("![a][b]\n\n[b]: https://example.test/a.png", ["p", "p"]),
        ("[a](javascript:alert(1)) [b](JaVa&#115;cript:x) <data:image/png;base64,AA>", ["p"]),
        ("[a](/api/chats) [b](//example.test)", ["p"]),
        ('[a](https://example.test "x\\" onclick=\\"y")', ["p", "a"]),
        ('```"><script>\n</pre><script>\n```', ["pre", "code"]),
        ("|a|\n|-:|", ["table", "thead", "tr", "th"]),
        pytest.param("<b>" * 70_000, ["pre"], id="long"),
        pytest.param(">" * 20 + " deep", ["pre"], id="deep"),
        pytest.param("|a" * 400 + "\n" + "|-" * 400 + "\na" * 400, ["pre"], id="wide"),
    ],
)
def test_markdown_runs_and_loads_nothing(markdown, tags):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html_of(markdown))
    assert [tag for tag, _ in found] == tags
    assert {name for _, each in found for name in each} <= {
        "href",
        "title",
        "target",
        "rel",
        "class",
        "align",
    }
    assert all("noreferrer" in each["rel"] for tag, each in found if tag == "a")
