"""Draws the README's chart from the first table of docs/benchmarks.md."""

from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
# The workload, the column that it is judged by, and how to say so.
BARS = (
    ("team", "Overall", "10 people, one system prompt"),
    ("agents", "Overall", "4 agents, one preamble"),
    ("documents", "Overall", "Questions about 3 documents"),
    ("dialogues", "Overall", "Recorded dialogues"),
    ("rewrite", "Tokens a second", "Rewriting a pasted file"),
    ("private", "Overall", "Chats with nothing in common"),
    ("alone", "Tokens a second", "One person alone"),
)
LEFT, TOP, ROW, WIDTH = 230, 44, 30, 400
GREY, GREEN = "#7d8590", "#1fae86"


def ratios() -> dict[str, dict[str, str]]:
    text = (DOCS / "benchmarks.md").read_text()
    lines = text[text.index("| Workload | Ideal") :].partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def draw() -> str:
    table = ratios()
    bars = [(label, float(table[name][column].removesuffix("x"))) for name, column, label in BARS]
    unit, bottom = WIDTH / max(ratio for _, ratio in bars), TOP + ROW * len(bars)
    shapes = ['<text x="8" y="20" font-weight="600">Speed, as a multiple of llama-server\'s</text>']
    for row, (label, ratio) in enumerate(bars):
        y, end = TOP + ROW * row, LEFT + ratio * unit
        beside = max(end, LEFT + unit) + 8
        shapes += [
            f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{end - LEFT:.0f}" height="20" fill="{GREEN}"/>',
            f'<text x="{beside:.0f}" y="{y + 15}" font-weight="600">{ratio:.2f}x</text>',
        ]
    peer = f"{LEFT + unit:.0f}"
    shapes += [
        f'<path d="M{peer} {TOP - 8}V{bottom}" stroke="{GREY}" stroke-dasharray="4 3"/>',
        f'<text x="{peer}" y="{bottom + 16}" text-anchor="middle">llama-server at its best</text>',
    ]
    size = f'width="{LEFT + WIDTH + 70}" height="{bottom + 26}"'
    style = f'font-family="sans-serif" font-size="14" fill="{GREY}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *shapes, "</svg>\n"]
    )


if __name__ == "__main__":
    (DOCS / "images" / "ratios.svg").write_text(draw())
