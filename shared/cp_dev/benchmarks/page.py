"""The benchmarks' page: a table for each section, and one chart."""

from itertools import groupby

from cp_dev import pages
from cp_dev.benchmarks.harness import CASES

RESULTS = pages.DOCS / "benchmarks.json"
"""What the page is made from, so that a machine with no GPU keeps the figures of one."""

_DEVICES = {"cpu": "CPU", "cuda": "GPU"}


def write(results):
    found = {device: _cases(results, device) for device in _DEVICES if device in results}
    judged = {device: list(filter(_has_target, cases)) for device, cases in found.items()}
    blocks = [
        f"{_DEVICES[device]}: {results[device]['hardware']}. Targets met: "
        f"{sum(map(_is_met, cases))} of {len(cases)}."
        for device, cases in judged.items()
    ]
    blocks += [
        pages.save_figure("Speed-up over the fastest peer", lambda ax: _chart(ax, judged), (7.5, 6))
    ]
    for device, cases in judged.items():
        if missed := [_miss(case) for case in cases if not _is_met(case)]:
            blocks += [f"## Missed targets, {_DEVICES[device]}", pages.markdown_table(missed)]
    for device, cases in found.items():
        for section, rows in groupby(cases, lambda case: case["section"]):
            table = pages.markdown_table([_row(case) for case in rows])
            blocks += [f"## {section}, {_DEVICES[device]}", table]
    pages.rewrite("benchmarks.md", blocks)


def _cases(results, device):
    """The registered cases that have results, section by section."""
    measured, sections = results[device]["cases"], [case.section for case in CASES]
    return [
        measured[case.title] | vars(case) | {"target": case.targets[device]}
        for case in sorted(CASES, key=lambda case: sections.index(case.section))
        if case.title in measured and device in case.targets
    ]


def _has_target(case):
    fastest = min((peer["seconds"] for peer in case["peers"].values()), default=0)
    return case["target"] and (fastest > 1e-3 or case["section"] == "Serving")


def _is_met(case):
    named = case["peers"].get(case["against"])
    if named is None:
        return _speed_up(case) >= case["target"]
    return named["seconds"] / case["ours"]["seconds"] >= case["target"] and _speed_up(case) >= 2


def _speed_up(case, job="ours"):
    return min(peer["seconds"] for peer in case["peers"].values()) / case[job]["seconds"]


def _target(case):
    return f"{case['target']:.4g}" + (f" over {case['against']}" if case["against"] else "")


def _miss(case):
    row = {"Case": case["name"], "Speed-up": _speed_up(case), "Target": _target(case)}
    if part := case.get("obstacle"):
        row["Part timed alone"] = part["figures"]
        row["Share of ours"] = f"{part['seconds'] / case['ours']['seconds']:.0%}"
        row["Ceiling"] = _speed_up(case, "obstacle")
    return row


def _cost(measured):
    seconds = measured["seconds"]
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    mark = "over " if measured["figures"] == "stopped" else "~" * (measured["share"] < 1)
    time = f"{mark}{float(f'{seconds * factor:.3g}'):,g} {unit}"
    return time if (measured["peak"] or 0) < 1e6 else f"{time}, {measured['peak'] / 1e6:,.0f} MB"


def _row(case):
    row = {"Case": case["name"], "Ours": _cost(case["ours"])}
    peers = sorted(case["peers"].items(), key=lambda peer: peer[1]["seconds"])
    row["Peers"] = "; ".join(f"{name} {_cost(measured)}" for name, measured in peers)
    row["Speed-up"] = _speed_up(case) if peers else ""
    if _has_target(case):
        row["Target"] = _target(case) + ", missed" * (not _is_met(case))
    if "floor" in case:
        row["Floor"] = _cost(case["floor"] | {"peak": None})
    if "growth" in case:
        row["Growth"] = case["growth"]
    return row


def _chart(ax, judged):
    sections = list(dict.fromkeys(case["section"] for cases in judged.values() for case in cases))
    for number, (device, cases) in enumerate(judged.items()):
        shift = 0.3 * (number - (len(judged) - 1) / 2)
        for met, label, marker in [(True, "meets its target", "o"), (False, "misses it", "x")]:
            shown = [case for case in cases if _is_met(case) == met]
            places = [sections.index(case["section"]) + shift for case in shown]
            style = {"alpha": 0.7, "label": f"{_DEVICES[device]}, {label}"}
            ax.plot(list(map(_speed_up, shown)), places, f"C{number}{marker}", **style)
    ax.axvline(1, color="black", linewidth=1)
    ax.set_yticks(range(len(sections)), sections)
    ax.set(xscale="log", xlabel="times as fast as the fastest peer")
    ax.invert_yaxis()
    ax.figure.legend(loc="outside lower center", ncols=2)
