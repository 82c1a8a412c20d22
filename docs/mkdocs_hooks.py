"""MkDocs hooks that add the README and the changelog to the site, and adapt the repository's relative links."""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

# mkdocs-click imports the command, which needs no Keras.
os.environ["_KERAS_ALIGN_DEFER_IMPORTS"] = "1"

_DOCS_DIRECTORY = Path(__file__).resolve().parent
_ROOT_PAGES = {
    "index.md": _DOCS_DIRECTORY.parent / "README.md",
    "CHANGELOG.md": _DOCS_DIRECTORY.parent / "CHANGELOG.md",
}
_RELATIVE_LINK = re.compile(r"\[(?P<text>[^][]*)\]\((?!https?:)(?P<path>[^)#\s]+)(?P<anchor>#[^)\s]*)?\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for uri, path in _ROOT_PAGES.items():
        files.append(File.generated(config, uri, content=path.read_text("utf-8")))
    return files


def on_page_markdown(markdown: str, page: Page, **kwargs: Any) -> str:
    """Points each relative link at its target in the site. A link to a source file becomes its text."""
    site_path = _DOCS_DIRECTORY / page.file.src_uri
    repository_path = _ROOT_PAGES.get(page.file.src_uri, site_path)
    site_paths = {path: _DOCS_DIRECTORY / uri for uri, path in _ROOT_PAGES.items()}

    def rewrite_link(link: re.Match[str]) -> str:
        target = (repository_path.parent / link["path"]).resolve()
        if not target.exists():
            return link[0]  # MkDocs reports it
        target = site_paths.get(target, target)
        if not target.is_relative_to(_DOCS_DIRECTORY):
            return link["text"]
        relative_path = Path(os.path.relpath(target, site_path.parent)).as_posix()
        return f"[{link['text']}]({relative_path}{link['anchor'] or ''})"

    return _RELATIVE_LINK.sub(rewrite_link, markdown)
