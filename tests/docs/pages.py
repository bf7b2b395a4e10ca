"""The manual's Markdown, and its code blocks by name."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]

CLAIMED = set()
"""The names of the blocks that the test modules imported so far run."""


class Block(NamedTuple):
    language: str
    text: str

    def json(self):
        return json.loads(self.text)

    def commands(self):
        """The text of each shell command, with the output that a `console` block shows for it."""
        if self.language == "console":
            steps = (step.partition("\n") for step in re.split(r"(?m)^\$ ", self.text)[1:])
            return [(command, shown) for command, _, shown in steps]
        found, pending = [], ""
        for line in self.text.replace("\\\n", "").splitlines(keepends=True) if self.language == "sh" else ():
            pending += line
            try:
                if words(pending):
                    found.append((pending.strip(), None))
            except ValueError:  # a quotation goes on
                continue
            pending = ""
        assert not pending, f"a quotation never ends: {pending}"
        return found


class Page:
    def __init__(self, file):
        self.file = file
        self.name = file.relative_to(ROOT).as_posix()
        self.text = file.read_text(encoding="utf-8")
        self.anchors, self.links, self.spans = [], [], []
        self.blocks = {}
        """By a name such as `docs/graphs.md#adding-one python`. A second of that name ends in ` 2`."""
        tokens, seen = MarkdownIt().enable("table").parse(self.text), Counter()
        for before, token in zip([None, *tokens], tokens, strict=False):
            if before and before.type == "heading_open":
                self.anchors.append(re.sub(r"[^\w -]", "", token.content.lower()).replace(" ", "-"))
            if token.type == "fence":
                section = f"#{self.anchors[-1]}" if len(self.anchors) > 1 else ""
                name = f"{self.name}{section} {token.info or 'text'}"
                seen[name] += 1
                self.blocks[name + f" {seen[name]}" * (seen[name] > 1)] = Block(token.info, token.content)
            for child in token.children or ():
                self.links += [child.attrs[key] for key in ("href", "src") if key in child.attrs]
                self.spans += [child.content] * (child.type == "code_inline")

    def __repr__(self):
        return self.name


def words(command):
    """Without a comment, or the `&` that puts it in the background."""
    return [word for word in shlex.split(command, comments=True) if word != "&"]


def runs(*names):
    """Says that a test runs these blocks, and hands them to it as `blocks`."""
    CLAIMED.update(names)
    return pytest.mark.parametrize("blocks", [names], indirect=True, ids=[names[0]])


def _pages(*patterns):
    return [Page(file) for pattern in patterns for file in sorted(ROOT.glob(pattern))]


MANUAL = _pages("README.md", "CONTRIBUTING.md", "SECURITY.md", "docs/*.md", "examples/*/README.md")
ALL_PAGES = MANUAL + _pages("CHANGELOG.md", "benchmarks/README.md", "fuzz/README.md")
PAGES = {page.name: page for page in ALL_PAGES}
BLOCKS = {name: block for page in MANUAL for name, block in page.blocks.items()}
