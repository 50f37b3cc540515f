"""Sphinx's settings for `make docs`, which builds the site from the repository's Markdown."""

from importlib import metadata

project = html_title = "distlbp"
release = metadata.version("distlbp")
extensions = ["myst_parser"]
# The source folder is the repository's root, so that links work there and on the site alike.
root_doc = "index"
include_patterns = ["index.rst", "CHANGELOG.md", "docs/*.md", "docs/*/*.md"]
myst_heading_anchors = 4
html_theme = "furo"
html_copy_source = False
html_show_copyright = False
