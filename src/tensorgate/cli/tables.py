"""Tables as the commands print them."""

from rich.console import Console
from rich.table import Table


def rendered(table: Table) -> str:
    """Wrapped only on a terminal, and with no spaces at the ends of lines."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
