"""The manual's pages and their code blocks."""

import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]


def get_page_id(page):
    return page.relative_to(REPOSITORY).as_posix()


def read_code_blocks(page):
    """Returns (language, code) for each Python and shell block, with continued shell lines joined."""
    blocks = re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return [(language, code.replace("\\\n", " ") if language == "sh" else code) for language, code in blocks]
