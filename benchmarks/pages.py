"""The tables in docs/ that the benchmarks write. Each stands between `<!-- name -->` and `<!-- end -->`."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def _section(name):
    return re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)


def rows_of(page, name):
    return [line[2:-2].split(" | ") for line in _section(name).search(page.read_text())[0].splitlines()]


def write_section(page, name, text):
    page.write_text(_section(name).sub(lambda _: text + "\n", page.read_text(), count=1))
