"""What counts as a secret, wherever a text, a variable or a file is about to be shown or shipped."""

import re
from pathlib import Path

MASK = "********"
SECRET_FILE_NAME = r"(.*[_-])?token(\.txt)?|.*\.(pem|key|env)|\.netrc|id_(rsa|ecdsa|ed25519)"
"""An extended regular expression for a whole name, so that `find` can use it too."""
_TOKEN = (
    r"\b(hf_|gh[opsu]_|github_pat_\w{22}_)[A-Za-z0-9]{30,}"  # The Hub and GitHub.
    r"|\bAKIA(?!\w*EXAMPLE)[A-Z2-7]{16}\b|\bsk-(proj|ant)-[\w-]{40,}"  # AWS, OpenAI and Anthropic.
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----"
)
_LOGIN = r"(?<=://)(?!git@)[^/\s@]+(?=@)"  # Everyone logs in to a git host as `git`.
_TEXT = rf"{_TOKEN}|{_LOGIN}|(?<=[?&])(\w{{0,16}}token|api_?key|sig|signature)=[^&\s]*"
_VARIABLE = r"(^|_)(TOKEN|SECRET|PASSWORD|API_?KEY|ACCESS_KEY|SECRET_KEY)$"
_SEARCHED_BYTES = 16 << 20


def has_secret(text: str) -> bool:
    """Tell whether a text contains a token, a private key, or an address with a password or a signature."""
    return bool(re.search(_TEXT, text))


def redact(text: str) -> str:
    """Return the text with a mask in place of all that `has_secret` finds."""
    return re.sub(_TEXT, MASK, text)


def is_secret_variable(name: str, value: str) -> bool:
    """Tell whether a variable is surely a secret. A number, as in EOS_TOKEN=2, is a token id and is not."""
    named = re.search(_VARIABLE, name, re.IGNORECASE)
    return has_secret(value) or bool(named and value and not value.isdigit())


def may_be_secret_variable(name: str, value: str) -> bool:
    """Tell whether a variable from outside the spec might be a secret. This errs on the side of masking."""
    return has_secret(value) or bool(re.search(rf"{_VARIABLE}|(^|_)(KEY|PASSWD)$", name, re.IGNORECASE))


def is_secret_file(path: Path) -> bool:
    """Tell whether a file is named like a key, or `contains_secret`."""
    return bool(re.fullmatch(SECRET_FILE_NAME, path.name, re.IGNORECASE)) or contains_secret(path)


def contains_secret(path: Path) -> bool:
    """Tell whether there is a token or a private key in a file's first 16 MiB, which covers a notebook."""
    with path.open("rb") as file:
        return bool(re.search(_TOKEN.encode(), file.read(_SEARCHED_BYTES)))
