"""Markdown tables, printed a line at a time."""


def print_header(*columns: str) -> None:
    print_line(*columns)
    print_line(*["---"] * len(columns))


def print_line(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"
