"""How messages spell an option for Python and for the command line."""

import pytest

from restpoint._log import option, options_as_flags


@pytest.mark.parametrize(
    ("arguments", "keyword", "flag"),
    [
        (["base"], "base=", "--base"),
        (["no_processor", True], "no_processor=True", "--no-processor"),
        (["dtype", "float32"], "dtype='float32'", "--dtype float32"),
        (["without", ["vae", "a b"]], "without=['vae', 'a b']", "--without vae --without 'a b'"),
        (["rename", {"$(a).": "b."}], "rename={'$(a).': 'b.'}", "--rename '$(a).=b.'"),
    ],
)
def test_an_option_is_spelled_as_the_caller_would_type_it(arguments, keyword, flag):
    with options_as_flags():
        assert option(*arguments) == flag
    assert option(*arguments) == keyword
