"""Shards that spell one value differently tie it all the same, or are refused."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from kinsplit import InputError


@pytest.mark.parametrize(
    ("first", "second", "name", "key"),
    [
        ("id,p\na,7\n", "id,p\nb,7.0\n", "t.csv", "7"),
        ('{"id":"a","p":-7}', '{"id":"b","p":"-7.00"}', "t.jsonl", "-7"),
        ("id,p\na,P0\n", "id, p\nb, P0\n", "t.csv", "P0"),
        ('id\tp\tc\na\t"P""0"\tx\n', 'id\tp\tc\nb\t"P""0"\t"Hi" there\n', "t.tsv", 'P"0'),
    ],
)
def test_a_key_is_the_same_in_every_shard(read, saved, first, second, name, key):
    assert read([saved(first, name), saved(second, name)], group_by="p")["key"] == [key, key]


def test_only_keys_and_join_values_lose_a_point_zero(read, saved):
    path = saved("id,site,p\n1.0,7.0,1.10\n1,8,v1.0\n")
    side = saved("site,label\n7,2.0\n8.0,3.0\n", "sites.csv")
    found = read(path, join=side, join_on="site", label="label", group_by="p")
    assert found == {"id": ["1.0", "1"], "label": ["2.0", "3.0"], "key": ["1.10", "v1.0"]}


def test_backslashes_that_only_some_shards_escape_are_refused(read, saved):
    shards = [saved('id,p,c\na,"x\\\\y",ok\n'), saved('id,p,c\nb,"x\\\\y","a \\"b\\" c"\n')]
    with pytest.raises(InputError, match="backslashes in column 'p'"):
        read(shards, group_by="p")
    assert read(shards)["id"] == ["a", "b"]


def test_timestamp_keys_with_and_without_a_zone_are_refused(read, saved):
    noon = datetime(2024, 3, 1, 12, tzinfo=ZoneInfo("Asia/Tokyo"))
    shards = [saved({"id": [1], "s": [noon]}), saved({"id": [2], "s": [noon.replace(tzinfo=None)]})]
    with pytest.raises(InputError, match="equal values would not match"):
        read(shards, group_by="s", time_zone="Asia/Tokyo")


def test_a_json_key_may_be_absent_from_a_shard_but_not_renamed(read, saved):
    first = saved('{"id":"a","patient":"P","patient_age":4}', "t.jsonl")
    absent = saved('{"id":"b","patient_age":5}', "t.jsonl")
    assert read([first, absent], group_by="patient")["key"] == ["P", None]
    with pytest.raises(InputError, match="Did you mean 'patient_id'"):
        read([first, saved('{"id":"b","patient_id":"P"}', "t.jsonl")], group_by="patient")


def test_tables_joined_end_to_end_must_agree_in_their_order(read, saved):
    with pytest.raises(InputError, match=r"'id,l,p' is the header in another order"):
        read(saved("id,p,l\na,P,cat\nid,l,p\nb,cat,P\n"))
    assert read(saved("id,p,l\np,p,l\n"))["id"] == ["p"]
