"""Sphinx's settings for `make docs`. The source folder is the repository, so the README's links work as they are."""

import re
import shutil
from pathlib import Path

from pygments.lexers import TextLexer

project = html_title = "toolnexus"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/reference.rst"]
html_theme = "furo"
html_show_copyright = html_copy_source = False

myst_heading_anchors = 4  # as on GitHub, so that a link to a heading is checked too
default_role = "code"  # docstrings put names in single backticks
autodoc_default_options = {"members": True, "undoc-members": True, "member-order": "bysource"}
autodoc_default_options["inherited-members"] = "object, BaseException, Exception, dict, tuple"  # all but theirs
autodoc_preserve_defaults = True
suppress_warnings = ["ref.python"]  # it takes the builtin `type` in a signature for the events' field of that name
python_maximum_signature_line_length = 100


def add_navigation(app, name, source):
    """Each of the README's tables of pages is a section of the site, in the same order."""
    if name == root_doc:
        for caption, rows in re.findall(r"(?m)^\| ([^|]+) \| \|\n\|---\|---\|\n((?:\| \[.*\n)+)", source[0]):
            pages = re.findall(r"(?m)^\| \[[^]]+\]\(([^)#]+)\.md\)", rows)
            pages += ["docs/reference"] if caption == "Reference" else []
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n" + "\n".join(pages) + "\n```\n"


def add_index(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app):
    for language in "csv", "output":
        app.add_lexer(language, TextLexer)
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_index)
