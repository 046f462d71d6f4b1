import pytest

from mtlcc_keras.core.errors import InputError
from mtlcc_keras.training.config import read_config


@pytest.fixture
def parse_config(tmp_path):
    def parse_config(text, encoding="utf-8"):
        (tmp_path / "team.toml").write_bytes(text.encode(encoding))
        return read_config(tmp_path / "team.toml")

    return parse_config


def test_case_hyphens_bom_and_crlf_are_normalized(parse_config):
    text = 'Model = "ConvGRU "\r\nbatch-size = 8\r\n[Settings]\r\nFilters = 64\r\nbatch_size = 8\r\n'
    assert parse_config(text, "utf-8-sig") == {"model": "convgru", "batch_size": 8, "filters": 64}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model = ""', "model = ''. Expected a name"),
        ('model = ["lstm"]', "Expected a name"),
        ("seed = 1.5", "seed = 1.5. Expected a whole number"),
        ("seed = true", "Expected a whole number"),
        ("filters = 8\n[settings]\nfilters = 64", "filters twice, as 8 and 64"),
        ("[training]\nepochs = 3", "table [training]"),
        ("seed = 1\nfilters =\N{NO-BREAK SPACE}64\n", r"Found: 'filters =\xa064'"),
        ("seed = 1\nmodel = convgru\n", "Found: 'model = convgru'"),
    ],
)
def test_invalid_config_error_names_cause(parse_config, text, message):
    with pytest.raises(InputError, match=r"team\.toml") as error_info:
        parse_config(text)
    assert message in str(error_info.value)


def test_non_utf8_config_is_rejected(parse_config):
    with pytest.raises(InputError, match="Save it again as UTF-8"):
        parse_config("seed = 1", "utf-16")


def test_empty_config_warns(parse_config):
    with pytest.warns(UserWarning, match="holds no settings"):
        assert parse_config("") == {}
