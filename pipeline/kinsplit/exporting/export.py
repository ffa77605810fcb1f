"""One export: written whole in a folder of its own, and then put in place."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.answers import Exported
from kinsplit.assignment.rules import EXCLUDED, SPLITS
from kinsplit.errors import OutputTakenError, SettingsError
from kinsplit.exporting import keys, tables
from kinsplit.names import folded, matching
from kinsplit.output import telling_ids
from kinsplit.reading import expressions, formats, values
from kinsplit.requests import Exporting
from kinsplit.runtime import access, store
from kinsplit.using import finished as outputs
from kinsplit.using import stages
from kinsplit.using.finished import Finished
from kinsplit.using.sets import Sets


def export(finished: Finished, destination: outputs.Path, settings: Exporting) -> Exported:
    wanted = (
        [("--key", settings.key)] if settings.key else [("--columns", n) for n in settings.columns]
    )
    _check_hidden(finished.report.settings, wanted)
    with finished.reached(), stages.passing(settings.work) as made:
        url = outputs.absolute("DESTINATION", destination)
        if f"{url}/".startswith(f"{finished.url}/"):
            raise SettingsError("DESTINATION must be outside the output, which never changes.")
        if formats.stated(url) and not (settings.format == "csv" and url.lower().endswith(".csv")):
            raise SettingsError(
                "DESTINATION is a folder or, for --format csv, a file ending in .csv."
            )
        if store.stat(url) or store.files_under(url):
            raise OutputTakenError(f"{url} exists. Name a new DESTINATION, or remove that one.")
        is_local = not access.protocol(url)
        parent = Path(url).parent if is_local else Path(tempfile.gettempdir())
        parent.mkdir(parents=True, exist_ok=True)
        sets = Sets(finished, settings, made, wanted, needs_shards=settings.format == "webdataset")
        _check_not_telling(finished, sets, wanted)
        with tempfile.TemporaryDirectory(prefix=".kinsplit-", dir=parent) as temporary:
            own = Path(temporary, Path(url).name)
            rows = _write(own, finished, settings, sets)
            files = [own] if own.is_file() else [path for path in own.rglob("*") if path.is_file()]
            if is_local:
                os.replace(own, url)
            else:
                _upload(
                    {path: f"{url}/{path.relative_to(own)}".removesuffix("/.") for path in files}
                )
        gone = {name: n for name in _written_sets(settings) if (n := sets.find(name).gone_rows)}
    return Exported(
        destination=url, format=settings.format, rows=rows, files=len(files), gone_rows=gone
    )


def _written_sets(settings: Exporting) -> Sequence[str]:
    return SPLITS if settings.format == "csv" else SPLITS[:EXCLUDED]


def _check_hidden(settings: Mapping[str, Any], wanted: Sequence[tuple[str, str]]) -> None:
    """With a vault, no column may be the label's, or be made from what the label is made from."""

    def origins(name: str, derive: Sequence[str]) -> set[str]:
        for number in matching(name, [step.partition("=")[0] for step in derive])[:1]:
            inputs = expressions.check(name, derive[number].partition("=")[2])
            return set[str]().union(*(origins(own, derive[:number]) for own in inputs))
        return {folded(name.rpartition(".")[2])}

    for flag, name in wanted if settings["vault"] else ():
        if origins(name, settings["derive"]) & origins(settings["label"], settings["derive"]):
            raise SettingsError(f"{flag} {name} would show the labels that the vault hides.")


def _check_not_telling(finished: Finished, sets: Sets, wanted: Sequence[tuple[str, str]]) -> None:
    """With a vault, no column may have the label in its text, as a path often does in train too."""
    settings = finished.report.settings
    if not (wanted and settings["vault"] and finished.label_kind == "class"):
        return
    names = [own.value for own in finished.report.balance[settings["label"]].classes[:2]]
    for table in islice(filter(len, sets.batches("train")), 1):
        labels = values.as_text(values.as_bytes(table["label"].combine_chunks()))
        others = pc.if_else(pc.equal(labels, names[0]), names[-1], names[0])
        for (flag, name), column in zip(wanted, table.columns[-len(wanted) :], strict=True):
            is_text = values.is_text(column.type)
            if is_text and telling_ids.by_name(column.combine_chunks(), labels, others).tells:
                raise SettingsError(
                    f"{flag} {name} has the label in its text, so it would show the labels that "
                    "the vault hides."
                )


def _upload(files: dict[Path, str]) -> None:
    try:
        store.in_threads(lambda path: store.upload(str(path), files[path]), list(files), 4)
    except BaseException:
        store.remove(list(files.values()))
        raise


def _write(path: Path, finished: Finished, settings: Exporting, sets: Sets) -> dict[str, int]:
    """Returns the rows of each set that was written."""
    report, is_csv = finished.report, settings.format == "csv"
    left = ((n, report.sizes[n].rows - sets.find(n).gone_rows) for n in _written_sets(settings))
    rows = {name: count for name, count in left if count}

    def keyed(name: str) -> Iterator[pa.Table]:
        last = sets.schema.names[-1] if settings.key else "id"
        return (own.select(["shard", "row", last]) for own in sets.batches(name))

    if is_csv and path.suffix.lower() == ".csv":
        whole = (own for name in rows for own in sets.batches(name))
        tables.write_csv(path, sets.schema, whole, settings)
        return rows
    path.mkdir()
    if is_csv:
        for name in rows:
            tables.write_csv(path / f"{name}.csv", sets.schema, sets.batches(name), settings)
    elif settings.format == "huggingface":
        for name in rows:
            own = (t.drop_columns(["split", "reason"]) for t in sets.batches(name) if len(t))
            tables.write_parquet(path / "data" / name, own)
        assert report.guarantee
        card = tables.dataset_card(rows, report.guarantee.statement)
        (path / "README.md").write_text(card, encoding="utf-8")
    elif report.settings["positional_ids"] and not settings.key:
        raise SettingsError("The split's ids are positions. Name the column of keys with --key.")
    elif settings.format == "datacomp":
        keys.write_uids(path, {name: keyed(name) for name in rows}, rows)
    else:
        hides_test = any(map(outputs.is_hidden, finished.under("manifest/test")))
        by_set = {name: keyed(name) for name in rows}
        keys.write_key_lists(path, by_set, sets.shards, hides_test=hides_test)
    return rows
