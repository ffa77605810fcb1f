import pytest
from rich_click import UsageError

from kinsplit import SettingsError
from kinsplit.cli.main import cli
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


def test_no_flag_of_any_command_drops_a_value():
    single = [
        (command, option)
        for command in cli.commands.values()
        for option in command.params
        if getattr(option, "help", None) and not (option.is_flag or "Repeatable" in option.help)
    ]
    assert len(single) > 100
    for command, option in single:
        with pytest.raises(UsageError, match=f"{option.opts[0]} takes one value"):
            command.make_context(command.name, [option.opts[0], "a", option.opts[0], "b"])
