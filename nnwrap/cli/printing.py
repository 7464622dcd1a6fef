"""Tables and lines that are safe to print, whatever text a file holds."""

from collections.abc import Sequence


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Aligned columns that are never cut or wrapped, so that each name can be copied or searched for."""
    from rich.cells import cell_len, set_cell_size  # counts wide characters as two

    lines = [[_cell(value) for value in row] for row in [header, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(set_cell_size, line, widths)).rstrip())


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else _escaped(str(value))


def print_line(text: str) -> None:
    """One line, with its unprintable characters written as in Python."""
    print(_escaped(text))


def _escaped(text: str) -> str:
    """Text from a file must not drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
