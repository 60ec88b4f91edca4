from urllib.parse import quote

import pytest

from harness.common.secrets import redacted


@pytest.mark.parametrize(
    "text",
    [
        "postgres://bob:{}@db.example/x",
        "https://bob:a@b{}@host.example",
        "https://{}@host.example/repo.git",
        "Max retries exceeded with url: /v1?q=Paris&key={} (Caused by",
        "'https://host.example/?X-Amz-Signature={}'",
        "https://host.example/?k={}0123456789abcdef",
        "{{'Authorization': 'Bearer {}'}}",
        "Client(api_key='{}')",
        "invalid token hf_{}abcdefghijklmnop",
    ],
)
def test_a_credential_goes_and_stays_gone(text):
    hidden = redacted(text.format("s3cr3tv4lue"))
    assert "s3cr3t" not in hidden and redacted(hidden) == hidden
    assert all(word in hidden for word in ("example", "Paris", "Caused") if word in text)


@pytest.mark.parametrize("name", ["SERPAPI_KEY", "PGPASSWORD", "hf_token", "AWS_SECRET_ACCESS_KEY", "GITHUB_PAT"])
def test_a_secret_variables_value_goes_in_any_spelling(monkeypatch, name):
    monkeypatch.setenv(name, value := "open/sesame \\é")
    assert "sesame" not in redacted(f"{value} {value!r} /path/{quote(value, '')}")


def test_ordinary_text_stays(monkeypatch):
    values = {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "4096", "PWD": "/home/me", "PATH": "/usr/bin"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    text = "false 4096 /home/me /usr/bin me@example.org http://a.example/?q=a&page=2 KeyError: 'token' hf_hub_download"
    assert redacted(text) == text
