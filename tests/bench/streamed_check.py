"""Checking every id and key of a large split with SQL, in bounded memory."""

import tempfile

import duckdb

_FAULTS = {
    "ids that are lost, repeated or invented": """
        SELECT id FROM (SELECT id, 1 AS given, 0 AS listed FROM corpus
                        UNION ALL SELECT id, 0, 1 FROM manifest)
        GROUP BY id HAVING sum(given) <> 1 OR sum(listed) <> 1""",
    "albums in two groups": """
        SELECT album FROM corpus JOIN manifest USING (id) WHERE album IS NOT NULL
        GROUP BY album HAVING min("group") <> max("group")""",
    "groups in two splits": """
        SELECT "group" FROM manifest WHERE split <> 'excluded'
        GROUP BY "group" HAVING min(split) <> max(split)""",
}


def faults(metadata, output):
    """How many there are of each kind."""
    with tempfile.TemporaryDirectory(dir=output.parent) as spill:
        settings = {"memory_limit": "2GiB", "temp_directory": spill}
        with duckdb.connect(config=settings | {"autoinstall_known_extensions": False}) as database:
            database.read_parquet(f"{metadata}/*.parquet").create_view("corpus")
            database.read_parquet(f"{output}/manifest/*/*.parquet").create_view("manifest")
            return {name: len(database.sql(query)) for name, query in _FAULTS.items()}
