"""One export: written whole in a folder of its own, and then put in place."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from kinsplit.answers import Exported
from kinsplit.assignment.rules import EXCLUDED, SPLITS
from kinsplit.errors import OutputTakenError, SettingsError
from kinsplit.exporting import keys, tables
from kinsplit.names import folded
from kinsplit.requests import Exporting
from kinsplit.runtime import access, store
from kinsplit.using import finished as outputs
from kinsplit.using import stages
from kinsplit.using.finished import Finished
from kinsplit.using.sets import Sets


def export(finished: Finished, destination: outputs.Path, settings: Exporting) -> Exported:
    label, hides = finished.report.settings["label"], finished.report.settings["vault"]
    if hides and folded(label) in {folded(n.rpartition(".")[2]) for n in settings.columns} | {
        *map(folded, settings.columns)
    }:
        raise SettingsError(f"--columns {label} would show the labels that the vault hides.")
    with finished.reached(), stages.passing(settings.work) as made:
        url = outputs.absolute("DESTINATION", destination)
        if f"{url}/".startswith(f"{finished.url}/"):
            raise SettingsError("DESTINATION must be outside the output, which never changes.")
        if store.stat(url) or store.files_under(url):
            raise OutputTakenError(f"{url} exists. Name a new DESTINATION, or remove that one.")
        is_local = not access.protocol(url)
        parent = Path(url).parent if is_local else Path(tempfile.gettempdir())
        parent.mkdir(parents=True, exist_ok=True)
        wanted = [("--columns", name) for name in settings.columns]
        sets = Sets(finished, settings, made, [("--key", settings.key)] if settings.key else wanted)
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
    return Exported(destination=url, format=settings.format, rows=rows, files=len(files))


def _upload(files: dict[Path, str]) -> None:
    try:
        store.in_threads(lambda path: store.upload(str(path), files[path]), list(files), 4)
    except BaseException:
        store.remove(list(files.values()))
        raise


def _write(path: Path, finished: Finished, settings: Exporting, sets: Sets) -> dict[str, int]:
    """Returns the rows of each set that was written."""
    report, is_csv = finished.report, settings.format == "csv"
    names = SPLITS if is_csv else SPLITS[:EXCLUDED]
    rows = {name: report.sizes[name].rows for name in names if report.sizes[name].rows}

    def keyed(name: str) -> Iterator[pa.Table]:
        last = sets.schema.names[-1] if settings.key else "id"
        return (own.select(["shard", "row", last]) for own in sets.batches(name))

    if is_csv and path.suffix.lower() == ".csv":
        whole = (own for name in rows for own in sets.batches(name))
        tables.write_csv(path, sets.schema, whole, escapes=settings.spreadsheet)
        return rows
    if (
        settings.format in ("datacomp", "webdataset")
        and report.settings["positional_ids"]
        and not settings.key
    ):
        raise SettingsError("The split's ids are positions. Name the column of keys with --key.")
    path.mkdir()
    for name, count in rows.items():
        if is_csv:
            tables.write_csv(
                path / f"{name}.csv", sets.schema, sets.batches(name), escapes=settings.spreadsheet
            )
        elif settings.format == "huggingface":
            own = (
                table.drop_columns(["split", "reason"])
                for table in sets.batches(name)
                if len(table)
            )
            tables.write_parquet(path / "data" / name, own)
        elif settings.format == "datacomp":
            keys.write_uids(path / f"{name}.npy", count, keyed(name))
        else:
            keys.write_key_lists(path / name, keys.list_names(finished.state.starts), keyed(name))
    if settings.format == "huggingface":
        assert report.guarantee
        card = tables.dataset_card(rows, report.guarantee.statement)
        (path / "README.md").write_text(card, encoding="utf-8")
    return rows
