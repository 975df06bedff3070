"""Sphinx settings for ``make book``. The source folder is the checkout's root."""

from pathlib import Path

from sphinx.application import Sphinx

project = "hybriduq"
author = "The hybriduq developers"
copyright = author

extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.mathjax",
    "sphinx.ext.napoleon",
    "sphinx-mathjax-offline",
]
root_doc = "docs/index"
include_patterns = ["README.md", "data/README.md", "docs/*.md", "notebooks/*.ipynb"]
exclude_patterns = [".*", "build"]

nb_execution_mode = "off"
nb_render_markdown_format = "myst"
nb_code_prompt_show, nb_code_prompt_hide = "Show the solution", "Hide the solution"
myst_enable_extensions = ["amsmath", "dollarmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 3

autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_custom_sections = [("Attributes", "params_style")]

html_theme = "furo"
html_title = "hybriduq"
html_copy_source = False
html_show_search_summary = False  # it needs a web server
html_static_path = ["static"]
html_css_files = ["book.css"]


def write_front_door(app: Sphinx, error: Exception | None) -> None:
    """Send ``index.html`` on to the contents page."""
    target = f"{root_doc}.html"
    page = f'<!doctype html><meta http-equiv="refresh" content="0; url={target}">'
    Path(app.outdir, "index.html").write_text(page, encoding="utf-8")


def setup(app: Sphinx) -> None:
    """Register the hook."""
    app.connect("build-finished", write_front_door)
