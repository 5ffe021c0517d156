"""Shards as rows. Their first samples are listed like a table's; any others are left to be streamed."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from diptych import console
from diptych.data.config import DataOptions
from diptych.data.media.extents import Spool
from diptych.data.rows import Listing, Problem, Row
from diptych.data.shards.archive import Entry, NoTarError, read_entries
from diptych.data.shards.counts import count_by_reading, stated_counts
from diptych.data.shards.fields import rows_of
from diptych.data.sources.names import name_of
from diptych.distributed import current_world
from diptych.errors import InputError
from diptych.files import digest

_SHARDS_SAMPLED = 32


@dataclass(frozen=True)
class Stretch:
    """Samples `start` to `stop` of a shard that has `total`."""

    shard: str
    start: int
    stop: int
    total: int

    def __len__(self) -> int:
        return self.stop - self.start

    def read(self, options: DataOptions) -> Iterator[list[Row]]:
        """The rows of exactly `len(self)` samples, whatever the shard turns out to hold."""
        wanted = itertools.islice(self._entries(), self.start, None)
        for number in range(self.start, self.stop):
            entry = next(wanted, None) or Entry(f"#{number + 1}", problem=f"the shard has fewer than {self.total:,}")
            if number == self.total - 1 and (extra := sum(1 for _ in wanted)):
                entry.problem = f"it and {extra:,} more are left out, since the shard is said to have {self.total:,}"
            yield rows_of(entry, self.shard, options)

    def _entries(self) -> Iterator[Entry]:
        try:
            yield from read_entries(self.shard, lambda number: self.start <= number < self.stop)
        except NoTarError:
            yield Entry("#1", problem="the shard is no tar file, or is damaged from its start")


def first_samples(stretches: Sequence[Stretch]) -> Iterator[str]:
    """Hashes of how some of the shards begin. To read them all would take an epoch."""
    for stretch in stretches[:: -(-len(stretches) // _SHARDS_SAMPLED)]:
        with suppress(NoTarError):
            for entry in itertools.islice(read_entries(stretch.shard), 1):
                images = (image if isinstance(image, bytes) else image.read() for image in entry.images.values())
                yield digest(entry.key, *entry.texts.values(), *images)


def list_shards(
    shards: Sequence[str], options: DataOptions, secondary: bool, most: int | None, spool: Spool
) -> tuple[Listing, list[Stretch]]:
    """The rows of the first `most` samples, and where the others are."""
    stated = current_world().on_main_process(lambda: stated_counts(shards))
    rows: list[Row] = []
    listed: dict[str, int] = {}
    counts: dict[str, int] = {}
    room = most
    with console.progress("Reading shards", len(shards), "shards") as meter:
        for shard in shards:
            if room == 0:
                break
            counts[shard], is_damaged = _list_shard(shard, options, room, spool, rows)
            listed[shard] = counts[shard] if room is None else min(room, counts[shard])
            if room is not None:
                room -= listed[shard]
            if stated.get(shard, counts[shard]) != counts[shard]:
                cause = "It is damaged" if is_damaged else "The shards are counted afresh"
                console.warn(f"{name_of(shard)} has {counts[shard]:,} of a stated {stated[shard]:,} samples. {cause}.")
                if not is_damaged:
                    stated = {}
            meter.advance()
    counts = stated | counts
    counts |= count_by_reading([shard for shard in shards if shard not in counts])
    rest = [Stretch(shard, listed.get(shard, 0), counts[shard], counts[shard]) for shard in shards]
    return _listing(rows, shards, options, secondary), [stretch for stretch in rest if len(stretch)]


def _list_shard(shard: str, options: DataOptions, room: int | None, spool: Spool, rows: list[Row]) -> tuple[int, bool]:
    """Add the rows of up to `room` samples. Returns the number of all its samples, and whether it is damaged."""
    count = 0
    entry = Entry("")
    for count, entry in enumerate(read_entries(shard, lambda number: room is None or number < room), start=1):
        if room is None or count <= room:
            sample_rows = rows_of(entry, shard, options)
            content = sample_rows[0].content
            if isinstance(content, bytes):
                content = spool.add(content)
            rows += [replace(row, content=content) for row in sample_rows]
    return count, "damaged" in entry.problem


def _listing(rows: list[Row], shards: Sequence[str], options: DataOptions, secondary: bool) -> Listing:
    present = {"text": any(row.caption for row in rows), "label": any(row.label for row in rows)}
    present["group"] = any(row.group for row in rows)
    named = {"text": options.text_column, "label": options.label_column, "group": options.group}
    is_readable = any(not isinstance(row.content, Problem) for row in rows)
    for role, name in named.items():
        if name is not None and is_readable and not present[role] and not secondary:
            raise InputError(f"No sample in {name_of(shards[0])} has a member '.{name}', or that key in its .json.")
    hint = (
        "Give each image a .txt or .cls member of the same name right beside it (tar --sort=name), "
        "or name a key of its .json member with --text-column."
    )
    roles = {"image", *(role for role, is_present in present.items() if is_present)}
    if not is_readable:
        roles.add("text")
    return Listing(rows, frozenset(roles), f"WebDataset, {console.counted(len(shards), 'shard')}", hint)
