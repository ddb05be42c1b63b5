"""The comparison as an SVG: one panel of bars for each of the main figures."""

from html import escape

PANELS = [
    "One run, CPU µs",
    "10,000 children, CPU s",
    "KiB per live child",
    "1,000 over HTTP, wall s",
    "Cancel 200, ms",
    "Import, ms",
]
WIDTH, LABEL, BAR, ROW = 460, 190, 200, 18
COLOURS = {"product": "#0b7285", "floor": "#ced4da"}


def draw(table, show):
    panels = [heading for heading in PANELS if heading in table]
    height = (len(table[panels[0]]) + 2) * ROW + 8
    parts = []
    for number, heading in enumerate(panels):
        left, top = number % 2 * WIDTH + 10, number // 2 * height + 24
        parts.append(f'<text x="{left}" y="{top}" font-weight="bold">{escape(heading)} (less is better)</text>')
        longest = max((value for value in table[heading].values() if not isinstance(value, str)), default=1)
        for line, (name, value) in enumerate(table[heading].items(), 1):
            y, length = top + line * ROW, 0 if isinstance(value, str) else BAR * value / longest
            label, colour = "toolnexus-trio" if name == "product" else name, COLOURS.get(name, "#868e96")
            parts += [
                f'<text x="{left + LABEL - 6}" y="{y}" text-anchor="end">{escape(label)}</text>',
                f'<rect x="{left + LABEL}" y="{y - 11}" width="{length:.1f}" height="13" fill="{colour}"/>',
                f'<text x="{left + LABEL + length + 4:.1f}" y="{y}">{escape(show(value))}</text>',
            ]
    size = f'width="{2 * WIDTH}" height="{(len(panels) + 1) // 2 * height + 10}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
