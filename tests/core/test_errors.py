import pytest

from mtlcc_keras.core.errors import InputError, redact_urls


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cannot read https://a:b@c@host/x.tif?sig=a.b/c: 404", "Cannot read https://host/x.tif: 404"),
        ("'/vsicurl/http://host/x?a=1' and https:/host/y?b.", "'/vsicurl/http://host/x' and https:/host/y."),
        ("Is /data/a@b/what?.tif in gs://bucket/a@b", "Is /data/a@b/what?.tif in gs://bucket/a@b"),
    ],
)
def test_input_error_omits_query_and_login(text, expected):
    assert str(InputError(text)) == expected


def test_redact_urls_removes_fragments_of_the_given_url():
    url = "https://user:password@host/x.zip?sig=ab/cd"
    assert redact_urls("url: /x.zip?sig=ab/cd, port 'password@host'", url) == "url: /x.zip, port 'host'"


def test_usage_error_omits_query(mtlcc, tmp_path):
    output = mtlcc("merge", "http://127.0.0.1/a.shard?sig=SECRET", "--out", tmp_path / "map.tif", fails=True)
    assert "a.shard" in output and "SECRET" not in output
