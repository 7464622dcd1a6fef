"""The measurements as Markdown tables and a chart."""

import statistics


def best(results, group, task):
    """The fastest contender of a group: (its median, its spread, its results), or None."""
    rows = [row for row in results.values() if row["group"] == group and task in row]
    if not rows:
        return None
    row = min(rows, key=lambda row: statistics.median(row[task]))
    middle = statistics.median(row[task])
    return middle, statistics.median(abs(x - middle) for x in row[task]) / middle, row


def _time(found):
    return f"{found[0] * 1e6:,.0f} ±{found[1]:.0%}" if found else "-"


def _ratio(above, below):
    return f"{above[0] / below[0]:.2f}" if above and below else "-"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def speedups(measured):
    """Keras's time over nnwrap's, by (workload, task) and then by backend."""
    found = {}
    for (name, backend), results in measured.items():
        for task in ("train", "predict"):
            if keras := best(results, "keras", task):
                found.setdefault((name, task), {})[backend] = keras[0] / best(results, "nnwrap", task)[0]
    return found


def tables(measured):
    steps, fits, starts = [], [], []
    for (name, backend), results in measured.items():
        for task in ("train", "predict"):
            ours, keras, baseline = (best(results, group, task) for group in ("nnwrap", "keras", "baseline"))
            idiomatic = results.get("idiomatic") and best({"": results["idiomatic"]}, "baseline", task)
            times = map(_time, (ours, keras, baseline, idiomatic))
            steps.append([name, task, backend, *times, _ratio(keras, ours), _ratio(ours, baseline)])
        if (ours := best(results, "nnwrap", "fit")) is not None:
            others = [best(results, group, "fit") for group in ("keras fit", "keras fit 50")]
            fits.append([name, backend, *map(_time, (ours, *others)), *(_ratio(each, ours) for each in others)])
        pair = [found and found[2] for found in (best(results, group, "train") for group in ("nnwrap", "keras"))]
        seconds = [f"{row['first step']:.2f}" if row else "-" for row in pair]
        starts.append([name, backend, *seconds, *(f"{row['memory'] / 1e6:,.0f}" if row else "-" for row in pair)])
    ratios = speedups(measured)
    means = {
        backend: statistics.geometric_mean(row[backend] for row in ratios.values())
        for backend in next(iter(ratios.values()), ())
    }
    header = [
        "Workload",
        "Call",
        "Backend",
        "nnwrap",
        "Keras",
        "Baseline",
        "Idiomatic",
        "Keras / nnwrap",
        "nnwrap / baseline",
    ]
    return [
        _table(header, steps),
        "Geometric mean of Keras / nnwrap: " + ", ".join(f"{key} {mean:.2f}" for key, mean in means.items()) + ".\n",
        _table(
            ["Workload", "Backend", "nnwrap `fit`", "Keras", "Keras, 50 steps a call", "Ratio", "Ratio to 50"], fits
        ),
        _table(["Workload", "Backend", "First step, s", "Keras", "Peak memory, MB", "Keras"], starts),
    ]


def chart(measured, path):
    from matplotlib.figure import Figure

    ratios = speedups(measured)
    axes = Figure((7, 4.2), layout="constrained").subplots()
    for i, backend in enumerate(next(iter(ratios.values()))):
        widths = [row[backend] - 1 for row in ratios.values()]
        axes.barh([j + (i - 1) * 0.27 for j in range(len(ratios))], widths, 0.27, left=1, label=backend)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks], minor=False)
    axes.set_yticks(range(len(ratios)), [" ".join(key) for key in ratios])
    axes.set_xlabel("Keras 3's time over nnwrap's, on the same backend")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend()
    axes.figure.savefig(path, dpi=100)
