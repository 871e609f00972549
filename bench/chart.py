"""Draw the results that compare.py left in build/bench."""

import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
from compare import RESULTS
from workloads import FLAVOURS, WORKLOADS

PEERS = {".keras": "#1f6fb4", ".h5": "#e08214"}
LABELS = {"resnet50": "ResNet50", "transformer": "Transformer", "tiny_layers": "2,000 layers"}


def main():
    found = {(w, f): RESULTS / f"{f}-{w}.json" for w in WORKLOADS for f in FLAVOURS}
    rows = {key: json.loads(p.read_text())["times"] for key, p in found.items() if p.exists()}
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, panels = plt.subplots(1, 2, sharex=True, sharey=True, figsize=(8, 4), layout="tight")
    for panel, what in zip(panels, ("save", "load"), strict=True):
        for shift, (peer, colour) in zip((-0.15, 0.15), PEERS.items(), strict=True):
            for row, times in enumerate(rows.values()):
                if not times[peer][what]:
                    continue
                pairs = zip(times[peer][what], times["kerchive"][what], strict=True)
                ratios = [theirs / ours for theirs, ours in pairs]
                panel.hlines(row + shift, min(ratios), max(ratios), colour)
                label = None if row else f"against {peer}"
                panel.plot(statistics.median(ratios), row + shift, "o", color=colour, label=label)
        panel.axvline(1, color="grey", linewidth=0.8)
        panel.set(title=what.title(), xscale="log", xlabel="times as fast as stock Keras")
        panel.set_xticks(ticks := (0.5, 1, 2, 5, 10, 20), [f"{tick}x" for tick in ticks])
        panel.minorticks_off()
    panels[0].set_yticks(range(len(rows)), [f"{LABELS[w]}, {f}" for w, f in rows])
    panels[0].invert_yaxis()
    panels[0].legend(loc="upper right")
    target = Path(__file__).parents[1] / "docs" / "benchmarks.svg"
    figure.savefig(target, metadata={"Date": None, "Creator": None, "Type": None, "Format": None})


if __name__ == "__main__":
    main()
