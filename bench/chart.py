"""Draw the tables "Save" and "Load" of docs/benchmarks.md, so that the two always agree."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
PEERS = {"`.keras`": "#1f6fb4", "`.h5`": "#e08214"}


def table(heading):
    """The rows of the first table under a heading, each as a dict by column."""
    section = PAGE.read_text().split(f"### {heading}\n")[1]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    columns, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def main():
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure = plt.figure(figsize=(8, 4.8), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, heading in zip(panels, ("Save", "Load"), strict=True):
        rows = table(heading)
        for shift, (peer, colour) in zip((-0.15, 0.15), PEERS.items(), strict=True):
            for number, row in enumerate(rows):
                if not row[peer]:
                    continue
                median, low, high = map(float, re.findall(r"[\d.]+", row[peer]))
                panel.hlines(number + shift, low, high, colour)
                label = None if number else f"against {peer.strip('`')}"
                panel.plot(median, number + shift, "o", color=colour, label=label)
        panel.axvline(1, color="grey", linewidth=0.8)
        panel.set(title=heading, xscale="log", xlim=(0.5, 25))
        panel.set_xlabel("times as fast as stock Keras")
        panel.set_xticks(ticks := (0.5, 1, 2, 5, 10, 20), [f"{tick}x" for tick in ticks])
        panel.minorticks_off()
        panel.set_yticks(range(len(rows)), [row["Model"] for row in rows])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    metadata = dict.fromkeys(("Date", "Creator", "Type", "Format"))
    figure.savefig(PAGE.with_suffix(".svg"), metadata=metadata)


if __name__ == "__main__":
    main()
