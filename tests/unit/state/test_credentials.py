"""Which names and values count as credentials."""

import pytest

from kerchive.state.credentials import is_credential


@pytest.mark.parametrize(
    "name",
    [
        *("api_key", "apiKey", "APIKEY", "X-Api-Key", "_password", "db_passwd", "Authorization"),
        *("token", "HF_TOKEN", "hub_token", "accessToken", "AWS_SECRET_ACCESS_KEY", "webhook_url"),
    ],
)
def test_a_text_under_such_a_name_is_a_credential(name):
    assert is_credential(name, "made-up") and is_credential(name, ("user", b"made-up"))
    assert not is_credential(name, 3) and not is_credential(name, None)


@pytest.mark.parametrize(
    "name", ["mask_token", "oov_token", "tokens", "tokenizer", "label_key", "author", "bypass", 7]
)
def test_a_text_under_another_name_is_not(name):
    assert not is_credential(name, "made-up")


def test_a_vocabularys_marked_token_is_not():
    assert not is_credential("token", "[MASK]") and not is_credential("fill_token", "<|fim|>")
