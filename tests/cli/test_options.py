import pytest

from kinsplit import SettingsError
from kinsplit.cli.options import make_job


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed = 1\nlabel =\u00a0'x'\n".encode(), r"line 2.*label =\\xa0"),
        (b"seed = [", "not valid TOML"),
        ("label = 'x'".encode("utf-16"), "Save it as UTF-8"),
        (b"[job]\nseed = 1", "'job' is not a setting"),
    ],
)
def test_a_bad_job_file_is_explained(tmp_path, content, message):
    (tmp_path / "job.toml").write_bytes(content)
    with pytest.raises(SettingsError, match=message):
        make_job(tmp_path / "job.toml", {"metadata": ("m",), "output": "o"})
