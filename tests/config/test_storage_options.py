import pytest

from kinsplit import Job, SettingsError, run
from kinsplit.config import storage_options
from kinsplit.storage import access


def job(options, **settings):
    return Job(**{"metadata": "m", "output": "o"} | settings, storage_option=options)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["anon=True", "timeout = 5"], {"anon": True, "timeout": 5}),
        (["secret=a=b/c+", "key=12345"], {"secret": "a=b/c+", "key": "12345"}),
        (["a.b=1", 'a.c={"d": null}'], {"a": {"b": 1, "c": {"d": None}}}),
        ({"region": "123", "a": {"b": "true"}}, {"region": "123", "a": {"b": "true"}}),
        ("region=eu-1", {"region": "eu-1"}),
    ],
)
def test_options_are_read_as_typed(given, expected):
    assert storage_options.nested(job(given).storage_option) == expected


@pytest.mark.parametrize("given", [["hunter2"], ["a=hunter2", "a.b=1"], {"a": {"hunter2"}}])
def test_a_bad_option_is_refused_unquoted(given):
    with pytest.raises(SettingsError, match="--storage-option") as failure:
        job(given)
    assert "hunter2" not in str(failure.value)


def test_one_stores_secret_is_not_sent_to_another():
    with pytest.raises(SettingsError, match=r"uses gs and s3.*secret is for"):
        run(job({"secret": "hunter2"}, metadata="gs://a/m", output="s3://b/o"))
    settings = job(["s3.key=a", "s3.secret=b", "gs.token=c"])
    with access.using(access.Session(access.of(settings))):
        given = access.locate("s3://b/o")[0].storage_options
    assert (given["key"], given["secret"], "token" in given, "gs" in given) == (
        "a",
        "b",
        False,
        False,
    )


def test_messages_lose_the_secrets_of_options_variables_and_urls(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "from-a-variable")
    options = {"connection_string": "Name=n;AccountKey=part-of-it;", "endpoint_url": "http://host"}
    text = "from-a-variable part-of-it http://host/a?sig=abc&b=1 sftp://me:word@there:22/a"
    expected = "*** *** http://host/a?***&b=1 sftp://***@there:22/a"
    assert storage_options.scrubbed(text, options) == expected
