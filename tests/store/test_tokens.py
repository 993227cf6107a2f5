"""The API's tokens, in a folder and in a bucket."""

import pytest

from tacl import config
from tacl.actions import tokens
from tacl.errors import NotFound, TaclError


def test_a_token_is_known_until_it_is_revoked_and_its_name_is_its_own(store_url, tmp_path):
    (tmp_path / "tacl.toml").write_text(f'store = "{store_url}"')
    settings = config.load(tmp_path / "tacl.toml")
    assert tokens.listed(settings) == [] and tokens.read(settings, "ci_1.x") is None
    secret = tokens.create(settings, "CI_1.x", "viewer", None, None, "ada")
    with pytest.raises(TaclError, match="already"):
        tokens.create(settings, "ci_1.x", "operator", None, None, "ada")
    assert tokens.read(settings, tokens.name_in(secret)).matches(secret)
    assert [(each.name, each.role, each.created_by) for each in tokens.listed(settings)] == [
        ("CI_1.x", "viewer", "ada")
    ]
    tokens.revoke(settings, "CI_1.x")
    assert tokens.read(settings, "CI_1.x") is None
    with pytest.raises(NotFound):
        tokens.revoke(settings, "CI_1.x")
