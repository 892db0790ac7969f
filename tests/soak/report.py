"""The table of figures that a run ends with."""

import plan


def table(journals):
    """`journals` has a `journal.Reader` for each runner."""
    readers = list(journals.values())
    pipelines = {name for names in plan.PIPELINES.values() for name in names}
    events = {name for reader in readers for name in reader.counts} - pipelines
    rows = [["", *journals]]
    rows.append(["pipelines", *(len(pipelines & reader.counts.keys()) for reader in readers)])
    for name in ["rounds", "batches"]:
        rows.append([name, *(f"{reader.counts[name]:,}" for reader in readers)])
    rows.append(["MiB checked", *(f"{reader.counts['bytes'] >> 20:,}" for reader in readers)])
    for name in sorted(events - {"rounds", "batches", "bytes"}):
        rows.append([name, *(f"{reader.counts[name]:,}" for reader in readers)])
    for name in next((reader.gauges[0] for reader in readers if reader.gauges), ()):
        rows.append([name, *(_early_and_late(reader.gauges, name) for reader in readers)])
    return "\n".join(
        f"{row[0]:<22}" + "".join(f"{cell:>20}" for cell in row[1:]).rstrip() for row in rows
    )


def _early_and_late(gauges, name):
    return f"{gauges[0][name]:,} -> {gauges[-1][name]:,}" if gauges else ""
