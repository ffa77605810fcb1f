"""--where, --derive and --missing."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from kinsplit import InputError, SettingsError
from kinsplit.tables.columns import expressions, sql
from tests import corpora


@pytest.mark.parametrize(
    "expression",
    [
        *("random()", "uuid()", "RANDOM() < 0.5", "main.random()", "nextval('s')", "stats(a)"),
        *("now()", "today()", "current_date", "current_timestamp", "age(a)", "ago(a)"),
        *("row_number() OVER ()", "sum(a) OVER (PARTITION BY b)", "count(*)", "a > avg(a)"),
        *("unnest([1, 2])", "(SELECT 1)", "a IN (SELECT a FROM t)", "EXISTS (FROM 'f.csv')"),
        *("list_transform(a, lambda x: x + random())", "current_setting('threads')", "version()"),
        *("*", "COLUMNS('a')", "?", "#1", "a; DROP TABLE t", "a, b", "a FROM t", "a) OR (b", "a +"),
        "(" * 5000 + "a" + ")" * 5000,
        "+".join("a" * 5000),
    ],
    ids=lambda expression: expression[:30],
)
def test_an_expression_that_depends_on_more_than_its_row_is_refused(expression):
    with pytest.raises(SettingsError, match=r"^--where"):
        expressions.check("--where", expression)


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        (r"regexp_extract(path, 'v_(.+_g\d+)_c', 1) -- random()", ["path"]),
        ('year(t) + T::int + age(t, "my day")', ["t", "my day"]),
        ("list_reduce(list_transform(a, lambda x: x + b), lambda p, q: p + q)", ["a", "b"]),
        ("exif -> 'k' ->> 'j' = 'now()' AND meta.site = version", ["exif", "meta", "version"]),
        ("nullif(split_part(a, '/', 1), '') || list_sum([1]) || array_to_string([], '')", ["a"]),
    ],
)
def test_the_columns_of_an_expression_are_found(expression, names):
    assert sorted(expressions.check("--where", expression)) == sorted(names)


def test_expressions_have_no_file_access(tmp_path):
    (tmp_path / "secret").write_text("x")
    with pytest.raises(Exception, match="disabled by configuration"):
        sql.evaluate(f"(SELECT content FROM read_text('{tmp_path}/secret'))", {"v": pa.array([1])})


def test_derived_columns_serve_every_setting_and_each_other(read, saved):
    path = saved({"path": ["Run/v_Run_g01_c1.avi", "Sit/v_Sit_g02_c1.avi", "x"], "s": [1, 2, 3]})
    derive = {
        "video": r"regexp_extract(path, 'v_(.+_g\d+)_c', 1)",
        "path": "upper(path)",
        "kind": "split_part(path, '/', 1)",
        "taken": "to_timestamp(s)",
        "one": "1",
    }
    settings = {"id": "path", "group_by": "video", "label": "kind", "time": "taken"}
    assert read(path, derive=derive, where=["video <> ''", "one = 1"], **settings) == {
        "id": ["RUN/V_RUN_G01_C1.AVI", "SIT/V_SIT_G02_C1.AVI", "X"],
        "key": ["Run_g01", "Sit_g02", None],
        "label": ["RUN", "SIT", "X"],
        "time": [10**6, 2 * 10**6, None],
        "kept": [True, True, False],
    }


def test_a_day_is_the_jobs_zones_never_the_machines(read, saved):
    path = saved({"id": [1], "t": [datetime(2024, 3, 1, 20, tzinfo=UTC)]})
    settings = {"derive": "day=t::date", "group_by": "day"}
    assert read(path, **settings)["key"] == ["2024-03-01"]
    assert read(path, **settings, time_zone="Asia/Tokyo")["key"] == ["2024-03-02"]


TEXT = "id;w;h;code;tags;big\na;9;10;12;1,2;1,234\nb;100;NA;34;3;5\nc;20,5;3;56;4,5;6\n"


@pytest.mark.parametrize(
    ("expression", "kept"),
    [
        ("w > h", [False, False, True]),
        ("w > 20.25 AND substr(code, 1, 1) = '3'", [False, True, False]),
        ("h IS NULL", [False, True, False]),
        ("len(string_split(tags, ',')) = 2", [True, False, True]),
        ("replace(big, ',', '')::int > 1000", [True, False, False]),
    ],
)
def test_text_that_spells_numbers_is_numbers_where_that_can_serve(read, saved, expression, kept):
    assert read(saved(TEXT), where=expression)["kept"] == kept


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"where": "big > 5"}, SettingsError, "'big' is text, such as '1,234'.*try_cast"),
        ({"where": "w / 2"}, SettingsError, "not true or false"),
        ({"where": "cod = 1"}, InputError, "no column 'cod'.*Did you mean 'code'"),
        ({"where": "w > 1000"}, InputError, "No row passes --where"),
        ({"derive": ["a=b", "b=w"]}, InputError, "no column 'b'"),
        ({"derive": "l=[w]", "time": "l"}, InputError, "'l' .* is a list"),
        ({"derive": "n=(w::int * 2)::tinyint", "label": "n"}, InputError, "row 1, column 'n'.*200"),
    ],
)
def test_an_expression_that_cannot_work_is_explained(read, saved, settings, error, message):
    with pytest.raises(error, match=message):
        read(saved(TEXT), **settings)


def test_an_expression_may_fail_in_filtered_rows(read, saved):
    path = saved({"id": [1, 2, 3], "t": ["2024-01-01", "failed", "2024-01-03"]})
    found = read(path, derive="day=t::date", group_by="day", where="id = 1")
    assert found["key"] == ["2024-01-01", None, "2024-01-03"]


def test_an_expression_gets_one_type_from_all_shards(read, saved):
    shards = [saved({"id": [n], "p": value}) for n, value in enumerate([[7], [7.0], [None]])]
    first, second, third = read(shards, derive="k=p::varchar", group_by="k")["key"]
    assert (first, third) == (second, None)


def test_missing_values_are_empty_everywhere_but_in_ids(read, saved):
    path = saved({"id": [-1, 0], "k": [-1.0, 0.0], "label": ["?", "0"]})
    settings = {"group_by": "k", "label": "label"}
    assert read(path, missing=["-1", "?", "K=0"], **settings) == {
        "id": [-1, 0],
        "key": [None, None],
        "label": [None, "0"],
    }
    assert read(path, missing="?", derive="j=label || 'x'", group_by="j")["key"] == [None, "0x"]


@pytest.mark.slow
def test_filtered_rows_are_listed_tie_groups_and_count_towards_nothing(split, tmp_path):
    corpus = corpora.messy(tmp_path, 1)
    kept = np.char.endswith(corpus.column("id").astype(str), "0") | (np.arange(1600) % 2 == 1)
    settings = {"label": "label", "group_by": "album", "test_size": 0.1, "validation_size": 0}
    where = "id LIKE '%0' OR split_part(id, '-', 3)::int % 2 = 1"
    result = split(corpus, corpora.TINY, where=where, max_excluded_share=0.05, **settings).check()
    assert np.array_equal(result["reason"] == "filtered", ~kept)
    labelled = int((kept & corpus.table["label"].is_valid().to_numpy()).sum())
    assert result.report.sizes["test"].rows == round(0.1 * labelled)
    assert sum(c.rows["corpus"] for c in result.report.balance["label"].classes) == labelled


def test_a_filtered_row_does_not_make_its_group_old(split, tmp_path):
    taken = corpora.START + np.concatenate([np.zeros(200, int), np.arange(200)]) * corpora.DAY
    corpus = corpora.write(tmp_path, taken=taken, key=np.arange(400) % 200)
    result = split(corpus, time="taken", group_by="key", where="id >= 200").check()
    assert result.report.excluded == {"filtered": 200}


def test_values_that_may_be_one_and_a_placeholder_are_warned_of(split, tmp_path):
    patients = [f"P{n // 2}" for n in range(900)] + ["p7", "P 400 "] + ["unknown"] * 98
    labels = ["cat", "dog"] * 499 + ["Cat", "cat"]
    grades = ["5"] * 999 + ["5.0"]
    corpus = corpora.write(tmp_path, patient=patients, grade=grades, label=labels)
    settings = {"group_by": "patient", "label": "label", "stratify_by": "grade"}
    warnings = split(corpus, corpora.TINY, **settings).report.warnings
    said = "\n".join(f"{warning.message} {warning.remedy}" for warning in warnings)
    assert "One value of 'patient' ties over 5% of the rows: 'unknown' (9.8%)" in said
    assert "--missing patient=unknown" in said
    assert "'P7' and 'p7'; 'P400' and 'P 400 '" in said
    assert "'5' and '5.0'" in said
    assert "'cat' and 'Cat'" in said
    derive = ["patient=lower(replace(patient, ' ', ''))", "label=lower(label)"]
    tidy = split(
        corpus, group_by="patient", label="label", missing="patient=unknown", derive=derive
    )
    assert not {"alike_values", "common_value"} & tidy.warnings.keys()
    assert tidy["group_rows"].max() == 3


@pytest.mark.parametrize("condition", ["w > h", "greatest(W, h) = w", "w BETWEEN h AND w"])
def test_numbers_beside_a_placeholder_are_not_ordered_by_the_alphabet(read, saved, condition):
    path = saved("id,w,h\na,1000,900\nb,900,1000\nc,?,?\n")
    with pytest.raises(SettingsError, match=r"by the alphabet.*such as '\?'"):
        read(path, where=condition)
    assert read(path, where=condition, missing="?")["kept"] == [True, False, False]
    assert read(path, where="w::varchar > h::varchar")["kept"] == [False, True, False]


@pytest.mark.parametrize("expression", ["v::varchar", "V || ''", "concat(v)", "cast(v AS text)"])
def test_text_that_spells_numbers_is_unchanged_where_it_is_used_as_text(read, saved, expression):
    path = saved("id,v\na,1.10\nb,1.1\nc,NA\n")
    assert read(path, derive=f"k={expression}", group_by="k")["key"] == ["1.10", "1.1", "NA"]


def test_long_integers_among_decimals_are_not_rounded(read, saved):
    path = saved("id,p\na,0.5\nb,123456789012345678\n")
    with pytest.raises(InputError, match=r"row 1.*would be rounded.*::varchar"):
        read(path, derive="k=coalesce(p, id::double)", group_by="k")
    found = read(path, derive="k=coalesce(p::varchar, id)", group_by="k")
    assert found["key"] == ["0.5", "123456789012345678"]


def test_a_missing_number_matches_with_a_point_zero_and_a_misspelt_column_is_named(read, saved):
    path = saved("id,patient\na,-1.0\nb,-1\nc,-1.5\n")
    for missing in ("-1", "patient=-1.0"):
        assert read(path, group_by="patient", missing=missing)["key"] == [None, None, "-1.5"]
    with pytest.raises(SettingsError, match="Did you mean 'patient'"):
        read(path, group_by="patient", missing="pateint=-1")


def test_numbers_are_noticed_long_after_the_first_placeholder(read, saved):
    rows = "".join(f"{n:0500},?,?\n" for n in range(5000))
    with pytest.raises(SettingsError, match="by the alphabet"):
        read(saved(f"id,w,h\n{rows}a,1000,900\n"), where="w > h OR w = '?'")


def test_a_missing_value_spelled_as_a_decimal_leaves_whole_numbers_whole(read, saved):
    path = saved("id,n\na,12345678901234567\nb,-1.0\n")
    found = read(path, derive="next=n + 1", group_by="next", missing="-1")
    assert found["key"] == ["12345678901234568", None]
