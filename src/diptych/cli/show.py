"""Results as text for people."""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import islice
from typing import Any

from diptych.console import counted, format_bytes, format_duration, one_line
from diptych.metrics.titles import footprint_rows, scored_items, titled

Result = dict[str, Any]
_LABELS_SHOWN = 10
_NAMES_SHOWN = 5
_COPIES_SHOWN = 3
_CELLS_SHOWN = 120  # characters
_WEAKEST_SHOWN = 15  # classes
_WEAKEST_AFTER_TRAINING = 5
_SHOWN_BY_VALUE = "f1 top1 accuracy accuracy_without_images text_to_image_r1 text_to_image_r10 cider".split()


def training(result: Result) -> str:
    if result.get("dry_run"):
        return _dry_run(result)
    lines = [*_comparison(result), f"Before is {one_line(result['baseline'])}."]
    for watched in result["watch"]:
        lines += ["", *_comparison(watched)]
    if "footprint" in result:
        rows = [["", *result["footprint"], "ratio"], *footprint_rows(result["footprint"])]
        lines += ["", *(f"{row[0]:<22}" + "".join(f"{cell:>10}" for cell in row[1:]) for row in rows)]
    lines += _weakest_classes(result, _WEAKEST_AFTER_TRAINING)
    if chosen := [head["name"] for head in result.get("heads", ()) if head["chosen"]]:
        lines += ["", f"Of {len(result['heads'])} kinds of head, the one chosen is: {chosen[0]}."]
    lines += ["", result["verdict"]]
    if result["drift"]:
        lines.append(result["drift"]["summary"])
    lines += [*(f"Note: {one_line(note)}" for note in result["notes"]), ""]
    lines += [f"Model:  {one_line(result['model'])}", f"Report: {one_line(result['report'])}"]
    return "\n".join([*lines, f"Time:   {format_duration(result['seconds'])}"])


def doctor(result: Result) -> str:
    lines = [", ".join(f"{name} {version}" for name, version in result["versions"].items()), *result["devices"]]
    lines += [f"A run takes {result['device']}, in {result['precision']}.", ""]
    rows = [("ok" if entry["ok"] else "FAILED", entry) for entry in result["checks"]]
    rows += [("-", entry) for entry in result["not_offered"]]
    width = max(len(entry["name"]) for _, entry in rows)
    lines += [f"{mark:<8}{entry['name']:<{width}}  {one_line(entry['detail'])}" for mark, entry in rows]
    lines += ["", f"Errors are relative to the CPU in fp32. This took {format_duration(result['seconds'])}."]
    if speed := result["speed"]:
        trained = speed["trained_pairs_per_second"]
        embedded = speed["embedded_images_per_second"]
        lines.append(
            f"ViT-{speed['arch']} at batch {speed['batch_size']} trains {trained:,g} pairs/s and embeds {embedded:,g} "
            f"images/s. Matrix products reach {speed['gflops']:,g} GFLOP/s."
        )
    return "\n".join(lines)


def tuned(result: Result) -> str:
    names = list(dict.fromkeys(name for row in result["trials"] for name in row["settings"]))
    best = result["best"]
    rows = [["trial", "state", result["metric"] or "score", *names]]
    for row in result["trials"]:
        values = (row["settings"].get(name, "") for name in names)
        cells = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in values]
        score = "" if row["score"] is None else f"{row['score']:.2f}"
        rows.append([str(row["trial"]), "best" if row == best else row["state"], score, *cells])
    lines = _aligned(rows)
    if result["running"]:
        lines.append(
            f"Other workers have {counted(result['running'], 'trial')} left. Run this again for their results."
        )
    if "elsewhere" in result:
        lines.append(f"The best model is another worker's: {one_line(result['elsewhere'])}")
    if "model" in result:
        lines += ["", training(result), f"Recipe: {one_line(result['recipe'])}"]
    return "\n".join([*lines, f"Trials: {one_line(result['table'])}"])


def pushed(result: Result) -> str:
    files = f"{counted(len(result['files']), 'file')} ({format_bytes(result['bytes'])})"
    place = f"the {'private' if result['private'] else 'public'} repository {result['name']}"
    lines = [
        f"Pushed {files} to {place}." if result["revision"] else f"Would push {files} to {place}. Nothing was sent."
    ]
    if result["left_out"]:
        lines.append(f"Left out, as the model runs without them: {', '.join(result['left_out'])}")
    if result["revision"]:
        lines.append(f"Load it as {result['name']}@{result['revision']}")
    return "\n".join(map(one_line, lines))


def demo(result: Result) -> str:
    searched = result.get("unseen", {}).get("after") or result["after"]
    lines = [f"Searches among {searched['images']} unseen emoji, with the right image's rank:"]
    for search in result["searches"]:
        lines.append(f"  {search['rank_before']:>3} -> {search['rank_after']:<3} {one_line(search['text'])}")
    invitation = "Try it on your own images, with a table of image and caption columns:"
    lines += ["", training(result), "", invitation, f"  {_command()} train clip pairs.csv --out runs/mine"]
    for job in result.get("jobs", ()):
        lines += ["", f"{job['title']} ({one_line(job['result']['report'])})", f"  {job['result']['verdict']}"]
        if drift := job["result"]["drift"]:
            lines.append(f"  {drift['summary']}")
        lines += (f"  {one_line(example)}" for example in job["examples"])
    if "serve" in result:
        lines += ["", "See them all on one page:", one_line(f"  {_command()} serve {_quoted(result['serve'])}")]
    return "\n".join(lines)


def scores(result: Result) -> str:
    sizes = {"rows": "row", "images": "image", "texts": "text", "classes": "class"}
    lines = [", ".join(counted(result[key], noun) for key, noun in sizes.items() if key in result)]
    columns = [result["first_stage"], result] if "first_stage" in result else [result]
    if len(columns) > 1:
        lines.append(f"{'':<27}{'alone':>7}{'reranked':>10}   with weight {result['rerank_weight']:g}")
    elif result.get("protocol") == "quick":
        lines[0] += "; each among a few others only (--protocol quick)"
    width = max([27, *(len(title) + 1 for title in titled(result).values())])
    for name, title in titled(result).items():
        digits = 2 if name.endswith(("loss", "painted_cosine")) else 1
        cells = "   ".join(f"{column[name]:>7.{digits}f}" for column in columns)
        lines.append(one_line(f"{title:<{width}}{cells}"))
    if unseen := result.get("unseen_answers"):
        lines.append(f"For {counted(unseen, 'row')}, the model lacks every right answer. They count as wrong.")
    lines += [*_weakest_classes(result, _WEAKEST_SHOWN), *_by_value(result.get("by", {}))]
    if "report" in result:
        lines += ["", f"Report: {one_line(result['report'])}"]
    return "\n".join([*lines, *(f"Note: {one_line(note)}" for note in result["notes"])])


def _weakest_classes(result: Result, most: int) -> list[str]:
    classes = result.get("per_class", {})
    flawed = {name: row for name, row in classes.items() if {row["recall"], row["precision"]} - {100, None}}
    shown = classes if len(classes) <= most else dict(islice(flawed.items(), most))
    if not flawed:
        return []
    rows = [["class", "right", "recall", "precision", "most often taken for"]]
    for name, row in shown.items():
        rates = ["-" if row[rate] is None else f"{row[rate]:.1f}" for rate in ("recall", "precision")]
        others = (f"{other} ({count})" for other, count in result["confusion"].get(name, {}).items() if other != name)
        rows.append([name, f"{row['right']} of {row['count']}", *rates, next(others, "")])
    rest = len(classes) - len(shown)
    return ["", *_aligned(rows), *([f"{counted(rest, 'other class')} had no lower recall."] if rest else [])]


def _by_value(parts: Result) -> list[str]:
    if not parts:
        return []
    titles = titled({name: part for part in parts.values() for name in part})
    names = [name for name in titles if name in _SHOWN_BY_VALUE] or list(titles)[:1]
    rows = [["", "rows", *(f"{titles[name]} (95% interval)" for name in names)]]
    for value, part in parts.items():
        cells = [
            "{value:5.1f} ({low:.1f} to {high:.1f})".format(**part[name]) if name in part else "" for name in names
        ]
        rows.append([value, f"{part['rows']:,}", *cells])
    return ["", *_aligned(rows)]


def _aligned(rows: list[list[str]]) -> list[str]:
    rows = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def answers(result: Result) -> str:
    if "written" in result:
        kind = " as a submission" if result["submission"] else ""
        return one_line(f"Wrote {counted(result['rows'], 'answer')} to {result['written']}{kind}.")
    if "predictions" in result:
        rows = result["predictions"]
        return "\n".join(
            one_line(f"{row['source']}: {row['text']} -> {row['answer']} ({row['confidence']:.0%})") for row in rows
        )
    return "\n".join(one_line(f"{answer['confidence']:>6.1%}  {answer['answer']}") for answer in result["answers"])


def check(result: Result) -> str:
    lines = [
        f"Read as   {result['read_as']}",
        f"Usable    {counted(result['samples'], 'row')}, {counted(result['images'], 'distinct image')}",
    ]
    if splits := result["splits"]:
        lines.append("Splits    " + ", ".join(f"{name} ({count:,})" for name, count in splits.items()))
    if result["duplicate_images"]:
        lines.append(f"Copies    {counted(result['duplicate_images'], 'file')} with the same content as another")
        lines += [f"  {copy['source']} = {copy['same_as']}" for copy in result["copies"][:_NAMES_SHOWN]]
    if groups := result["near_duplicates"]:
        files = counted(sum(map(len, groups)), "file")
        lines.append(
            f"Near      {counted(len(groups), 'group')} of near copies, with {files}. The held-out part divides none."
        )
        for group in groups[:_NAMES_SHOWN]:
            lines.append(f"  {' ~ '.join(group[:_COPIES_SHOWN])}" + (" ~ ..." if len(group) > _COPIES_SHOWN else ""))
    if result["duplicate_rows"]:
        lines.append(f"Repeats   {counted(result['duplicate_rows'], 'row')} with the same image and text as another")
    if words := result.get("caption_words"):
        lines.append(
            f"Captions  {result['captions']:,} distinct, {result['shared_captions']:,} of them on several images; "
            f"{words['min']} to {words['max']} words, median {words['median']:g}"
        )
    if labels := result["labels"]:
        commonest = ", ".join(f"{label} ({count:,})" for label, count in list(labels.items())[:_LABELS_SHOWN])
        lines.append(f"Labels    {len(labels):,}: {commonest}" + (", ..." if len(labels) > _LABELS_SHOWN else ""))
    if "groups" in result:
        lines.append(f"Groups    {result['groups']:,}")
    if "truncated_captions" in result:
        lines.append(f"Too long  {counted(result['truncated_captions'], 'caption')}, which the model would cut")
    if "shared_with_val" in result:
        lines.append(f"Leaks     {counted(result['shared_with_val'], 'image')} also in the validation data")
        lines += [f"  {source}" for source in result["leaks"][:_NAMES_SHOWN]]
    if unused := result["unused"]:
        lines.append(f"Not used  {counted(sum(kind['count'] for kind in unused), 'file')}")
        for kind in unused:
            names = ", ".join(kind["sources"][:_NAMES_SHOWN]) + (", ..." if kind["count"] > _NAMES_SHOWN else "")
            lines.append(f"  {counted(kind['count'], kind['kind'])}: {names}")
    lines.append(f"Skipped   {counted(len(result['skipped']), 'row')}")
    reasons: dict[tuple[str, str], list[str]] = {}  # an image's rows differ only in the line that they name
    for entry in result["skipped"]:
        reasons.setdefault((entry["source"], entry["reason"].partition(" (")[0]), []).append(entry["reason"])
    for (source, _), (first, *others) in reasons.items():
        lines.append(f"  {source}: {first}" + (f", and {counted(len(others), 'more row')}" if others else ""))
    return "\n".join(map(one_line, [*lines, *(f"Warning: {warning}" for warning in result["warnings"])]))


def packed(result: Result) -> str:
    size = f"{counted(result['samples'], 'sample')} in {counted(result['shards'], 'shard')}"
    skipped = f" Skipped {counted(len(result['skipped']), 'row')}." if result["skipped"] else ""
    return one_line(f"Wrote {size} ({format_bytes(result['bytes'])}) to {result['out']}.{skipped}")


def cache(result: Result) -> str:
    freed = f"Freed {format_bytes(result['freed_bytes'])}. " if result["freed_bytes"] else ""
    indexes = f" Indexes of served data take {format_bytes(result['index_bytes'])}." if result["index_bytes"] else ""
    return (
        f"{freed}The feature cache in {one_line(result['folder'])} holds {format_bytes(result['bytes'])} "
        f"of at most {format_bytes(result['limit'])}.{indexes}"
    )


def embedding(result: Result) -> str:
    embeddings = counted(result["count"], f"{result['kind']} embedding")
    return one_line(f"Wrote {embeddings} of width {result['width']} to {' and '.join(result['files'])}.")


def prediction(row: Result) -> str:
    labels = ", ".join(f"{label} ({row['scores'][label]:.0%})" for label in row["labels"])
    none = "none; it is unlike every class" if row.get("unfamiliar") else "none"
    return one_line(f"{row['source']}: {labels or none}")


def labelled(result: Result) -> str:
    counts = [f"{label} ({count:,})" for label, count in result["counts"].items()]
    commonest = ", ".join(counts[:_LABELS_SHOWN]) + (", ..." if len(counts) > _LABELS_SHOWN else "")
    lines = [f"Wrote {counted(result['images'], 'image')} to {result['written']}.", f"Labels: {commonest or 'none'}"]
    if result["unlabelled"]:
        lines.append(f"No label: {counted(result['unlabelled'], 'image')}")
    return "\n".join(map(one_line, lines))


def audit(result: Result) -> str:
    groups = result["near_duplicates"]
    findings = {
        "Near duplicates": f"{counted(len(groups), 'group')}, with {counted(sum(map(len, groups)), 'file')}",
        "Leaks": counted(len(result["leaks"]), "image") + " with a copy or a relative in a later split",
        "Suspect labels": f"{len(result['suspect_labels']):,}",
        "Suspect captions": f"{len(result['suspect_captions']):,}",
        "Outliers": f"{len(result['outliers']):,}",
        "Poor images": f"{len(result['poor_images']):,} blank, blurred or tiny",
    }
    findings |= {title: f"not checked: {reason}" for title, reason in result["not_checked"].items()}
    lines = [f"Audited {counted(result['images'], 'image')}.", *_aligned([list(pair) for pair in findings.items()]), ""]
    lines.append(f"The cleaned table leaves out {counted(result['removed'], 'row')}, which removed.csv lists.")
    lines += [f"Table:  {one_line(result['cleaned'])}", f"Report: {one_line(result['report'])}"]
    return "\n".join(lines)


def captions(result: Result) -> str:
    written = result["written"]
    count = counted(len(result["captions"]), "caption")
    if written or result["kept"]:
        return one_line(f"Wrote {count} to {written[0] if len(written) == 1 else 'side files'}.")
    return "\n".join(one_line(f"{caption['source']}: {caption['text']}") for caption in result["captions"])


def indexed(result: Result) -> str:
    kinds = ("added", "changed", "updated", "restored", "removed")
    changes = ", ".join(f"{result[kind]:,} {kind}" for kind in kinds if result[kind])
    lines = [f"{result['out']} has {counted(result['images'], 'image')}: {changes or 'none is new'}."]
    if result["hidden"]:
        hidden = counted(result["hidden"], "image")
        lines.append(f"Hidden but kept: {hidden} that the data lacks, or that you removed. --prune erases them.")
    if result["skipped"]:
        lines.append(f"Skipped {counted(len(result['skipped']), 'row')}.")
    if result["columns"]:
        lines.append(f"Columns for --where: {', '.join(result['columns'])}")
    return "\n".join(map(one_line, lines))


def hits(result: Result) -> str:
    lines = []
    for hit in result["hits"]:
        cells = "; ".join(f"{name}: {cell}" for name, cell in hit["columns"].items() if cell not in (None, ""))
        lines.append(f"{hit['score']:>7.3f}  {hit['image']}  {cells[:_CELLS_SHOWN]}".rstrip())
        lines += (f"{'=':>7}  {copy}" for copy in hit["copies"][:_COPIES_SHOWN])
        if len(hit["copies"]) > _COPIES_SHOWN:
            lines.append(f"{'=':>7}  {len(hit['copies']) - _COPIES_SHOWN:,} more")
    return "\n".join(map(one_line, lines)) or "No image passes the conditions."


def exported(result: Result) -> str:
    lines = [f"Wrote {counted(len(result['files']), 'file')} ({format_bytes(result['bytes'])}) to {result['out']}."]
    if parity := result["parity"]:
        cosines = ", ".join(f"{cosine:.5f} for {kind}" for kind, cosine in parity.items())
        lines.append(f"Lowest cosine to ours: {cosines}.")
    return "\n".join(map(one_line, [*lines, *(f"Note: {note}" for note in result["notes"])]))


def saved_model(result: Result) -> str:
    return f"Model: {one_line(result['model'])}"


def _command() -> str:
    """How to start Diptych from here: `make demo` leaves it off the PATH."""
    beside_python = shutil.which("diptych", path=os.path.dirname(sys.executable))
    if shutil.which("diptych") or beside_python is None:
        return "diptych"
    with suppress(ValueError):  # On Windows, another drive.
        beside_python = os.path.relpath(beside_python)
    return _quoted([beside_python])


def _quoted(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _comparison(result: Result) -> list[str]:
    """A dataset that the model has partly seen gets a second table, of the unseen rows. Only that shows gains."""
    unseen = result.get("unseen")  # A stored result may be older.
    if not unseen or not unseen["after"] or not (unseen["trained"] or unseen["validated"]):
        return _table(result)
    rest = result | {"data": "its unseen part", "before": unseen["before"], "after": unseen["after"]}
    return [*_table(result | {"gain": {}}), "", *_table(rest)]


def _table(result: Result) -> list[str]:
    titles = {name: one_line(title) for name, title in titled(result["after"]).items() if not name.endswith("_rank")}
    width = max(20, *map(len, titles.values()))
    lines = [
        f"On {one_line(result['data'])}, {counted(*scored_items(result['after']))}:",
        f"{'':<{width}}{'before':>7}{'after':>7}" + (f"{'gain':>7}  95% interval" if result["gain"] else ""),
    ]
    for name, title in titles.items():
        before = result["before"].get(name)
        after = result["after"][name]
        if (gain := result["gain"].get(name)) is not None:
            numbers = f"{before:>7.1f}{after:>7.1f}{gain['value']:>+7.1f}  {gain['low']:+.1f} to {gain['high']:+.1f}"
        else:
            digits = 2 if name.endswith(("loss", "cosine", "distance")) else 1
            shown_before = "" if before is None else f"{before:.{digits}f}"
            numbers = f"{shown_before:>7}{after:>7.{digits}f}"
        lines.append(f"{title:<{width}}{numbers}")
    return lines


def _dry_run(result: Result) -> str:
    length = f" of {counted(result['steps'], 'step')}" if result["steps"] else ""
    return "\n".join(
        [
            f"Dry run{length}. Nothing was written. Estimates:",
            f"Time    {format_duration(result['estimated_seconds'])}",
            f"Memory  {format_bytes(result['estimated_memory_bytes'])}",
            f"Disk    {format_bytes(result['estimated_disk_bytes'])} for the run, "
            f"{format_bytes(result['estimated_cache_bytes'])} more in the feature cache",
        ]
    )
