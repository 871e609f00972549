"""Which names and values count as credentials."""

import collections

import pytest

from kerchive.state.credentials import is_credential
from kerchive.state.redaction import Redactor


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


@pytest.mark.parametrize("name", ["secret_activation", "password_file", "api_key_env", "auth_mode"])
def test_a_text_about_a_credential_is_not_one(name):
    assert not is_credential(name, "made-up")


def test_a_url_with_a_password_is_one_under_any_name():
    assert is_credential("database", "postgresql://ada:made-up@db.invalid/runs")
    assert not is_credential("database", "postgresql://ada@db.invalid:5432/runs")


def test_a_copy_has_none_for_each_credential_and_the_original_is_untouched():
    pair = collections.namedtuple("Pair", "user password")
    data = {"a": [{"Authorization": "x", "n": 1}], "b": pair("ada", "y"), "c": [1.0]}
    data["self"] = data
    redactor = Redactor()
    public = redactor.redacted(data, "cfg")
    assert (public["a"], public["b"]) == ([{"Authorization": None, "n": 1}], ("ada", None))
    assert public["c"] is data["c"] and data["a"][0]["Authorization"] == "x"
    assert redactor.withheld == {"cfg/a/0/Authorization": ["x"], "cfg/b/password": ["y"]}


def test_a_table_of_words_stays_whole_but_for_a_key_that_is_no_word():
    table = {f"word{letter}": letter for letter in "abcdefghijklmnop"} | {"password": "Passwort"}
    assert Redactor().redacted(table, "table") is table
    assert Redactor().redacted(table | {"api_key": "x"}, "table") == table | {"api_key": None}
    assert Redactor().redacted(numbered := {"password": 3, "secret": 4}, "table") is numbered


RANDOM = "9fQ2" + "x7Lp0Zk3" * 4


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("id_to_token", {0: "a", 1: RANDOM}), ("idx2token", ["a", "b"]), ("pool_token", "first")],
        *[("readout_token", "cls"), ("pad_token", "extra_id_10"), ("auth", ["login", "logout"])],
        *[("sort_key", "loss"), ("label_key", "image/class"), ("model_key", "EfficientNetV2B0")],
        *[("feature_key", "block5_conv3"), ("forward_pass", "fast"), ("commit", RANDOM)],
        *[("tag", "sk-learn-compatible-estimator"), ("url", "https://a.invalid/w?tokens=3")],
        *[("title", "Bearer bonds"), ("config", '{"mask_token": "-"}'), ("format", "{token}")],
    ],
)
def test_vocabularies_labels_and_keys_of_dicts_are_no_credentials(name, value):
    assert not is_credential(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "made-up") for name in ("ANTHROPIC_KEY", "AZURE_STORAGE_KEY", "kaggle_key")),
        *((name, "made-up") for name in ("db_pass", "HF_TOKEN_READ", "token_hf", "hftoken")),
        *[("acme_key", RANDOM), ("acme_token", "abc123xyz789"), ("auth", ["ada", "made-up"])],
        *((None, prefix + RANDOM) for prefix in ("Bearer ", "hf_", "sk-", "ghp_")),
        *((None, f"https://a.invalid/w?{q}=x") for q in ("token", "access_token", "v=1&sig")),
        (None, "AKIA" + "MADEUP00" * 2),
    ],
)
def test_a_services_name_or_the_look_of_a_text_tells_a_credential(name, value):
    assert is_credential(name, value)


def test_a_bare_key_is_judged_by_its_section():
    data = {"wandb": {"key": "made-up"}, "sort": {"key": "loss"}}
    assert Redactor().redacted(data, "") == {"wandb": {"key": None}, "sort": {"key": "loss"}}


def test_a_nested_credential_is_withheld_from_texts_that_were_made_of_it():
    redactor, config = Redactor(), {"gain": 2, "api_key": "made-up-and-long"}
    redactor.learn({"config": config})
    assert redactor.named("text", str(config), "text") is None
    assert Redactor().named("text", '{"gain": 2, "pwd": "x"}', "") == '{"gain": 2, "pwd": null}'
