"""Taking credentials out of error text, which is stored in runs and shown in reports."""

import json
import os
import re
from typing import Annotated
from urllib.parse import quote, quote_plus

from pydantic import AfterValidator

HIDDEN = "[redacted]"
SHORTEST_SECRET = 4
_WORDS = "key|token|secret|pass|passwd|password|passphrase|pwd|credentials?|auth|authorization|cookie|sig|signature"
_VARIABLE = re.compile(rf"(?:{_WORDS}|(?<![a-z])(?:pat|dsn|webhook))(?![a-z])", re.IGNORECASE)
_NOT_SECRET = re.compile(r"(?:OLD)?PWD|SSH_AUTH_SOCK|.*_(?:FILE|PATH|DIR|MODE)")
_VALUE = r"[^\s&#'\"<>)\\]"
_PATTERNS = [
    r"(://)[^\s/'\"]+(?=@)",  # a user and password before a URL's host
    rf"([?&;#][\w.-]{{0,64}}?(?:{_WORDS}|appid|code|session)=){_VALUE}+",
    r"([?&#][\w.-]{1,64}=)(?=[\w.%=-]{0,64}\d)[\w.%=-]{20,}",  # in a URL, what looks like a key under any name
    rf"(\bBearer +|\bAuthorization['\"]?: *['\"]?(?:Basic|Token) +){_VALUE}{{8,}}",
    rf"((?:api[_-]?key|[_-]token|secret|password)['\"]?(?:=|: ?)['\"]?)(?=[^\s'\"]{{0,64}}\d){_VALUE}{{8,}}",
    r"(\b)(?:hf_|sk-|gh[pousr]_|github_pat_|xox[abp]-)(?=[\w-]{0,64}(?-i:[A-Z\d]))[\w-]{20,}",
]
_CREDENTIALS = [re.compile(pattern, re.IGNORECASE) for pattern in _PATTERNS]


def redacted(text: str) -> str:
    """Without the values of secret-looking environment variables, and without credentials in URLs and headers."""
    spellings = {
        spelling
        for name, value in os.environ.items()
        if _is_secret(name, secret := value.strip())
        for spelling in (secret, quote(secret, ""), quote_plus(secret), repr(secret)[1:-1], json.dumps(secret)[1:-1])
    }
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, HIDDEN)
    for pattern in _CREDENTIALS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


ErrorText = Annotated[str, AfterValidator(redacted)]
"""A field of a record. It is redacted on reading too, since an older run may hold a secret."""


def _is_secret(name: str, value: str) -> bool:
    is_switch = len(value) < SHORTEST_SECRET or value.lower() in ("true", "false", "none")
    return bool(_VARIABLE.search(name)) and not is_switch and not _NOT_SECRET.fullmatch(name)
