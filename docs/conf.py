"""Sphinx's settings for the manual. CONTRIBUTING.md has the command, and toc.yml the navigation."""

from pygments.lexers.special import TextLexer
from sphinx.application import Sphinx

project = html_title = "jaxrl"
extensions = ["myst_parser", "sphinx_external_toc"]

# The source folder is the repository's root, so that each relative link is the same on the site and on GitHub.
include_patterns = ["*.md", "docs/*.md", "examples/*/README.md"]
external_toc_path = "docs/toc.yml"

myst_heading_anchors = 4  # with GitHub's spelling
myst_enable_extensions = ["html_image"]

smartquotes = False  # it would turn the two hyphens of a flag into a dash
html_theme = "furo"
html_copy_source = html_show_copyright = False


def setup(app: Sphinx) -> None:
    app.add_lexer("csv", TextLexer)  # GitHub knows this language, and Pygments does not
