"""Text for a terminal."""

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [list(header), *(["-" if cell in (None, "") else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def printable(lines: Sequence[str]) -> str:
    """Blanks out control characters: an engine's message may hold escape codes for the terminal."""
    return "\n".join("".join(char if char.isprintable() else " " for char in line) for line in lines)


def page(sections: Sequence[Sequence[str]], problems: Sequence[str], warnings: Sequence[str]) -> str:
    """The sections that have lines, and then the two lists."""
    lists = {"Problems:": problems, "Warnings:": warnings}
    listed = [[heading, *(f"  - {line}" for line in lines)] for heading, lines in lists.items() if lines]
    return "\n\n".join(printable(section) for section in (*sections, *listed) if section)
