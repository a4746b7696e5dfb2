"""Keep the parts of a URI that can contain a secret out of logs, files and jobs: userinfo, query and fragment."""

import re
from urllib.parse import unquote_plus

REDACTED = "***"
_PATH_SCHEMES = ("sqlite", "file", "s3")  # In their paths, "@" is part of a name.
_QUERY_START = re.compile(r"[?#;]")


def get_public_address(address: str) -> str:
    """Return the scheme, host, port and path, or only the scheme if the end of the userinfo is ambiguous."""
    scheme, separator, remainder = address.partition("://") if "://" in address else ("", "", address)
    has_plain_host = not re.search(r"[:@]", remainder.partition("/")[0])
    if "@" in remainder and not (scheme in _PATH_SCHEMES and has_plain_host):
        userinfo, _, remainder = remainder.rpartition("@")
        if "/" in userinfo or _QUERY_START.search(userinfo):  # The "@" may be in a password, a path or a query.
            return scheme + separator + REDACTED
    return scheme + separator + _QUERY_START.split(remainder, maxsplit=1)[0]


def redact_secrets(text: str, address: str) -> str:
    """Remove the secrets of `address` from `text`, which may quote it whole, in pieces or percent-encoded."""
    public_address = get_public_address(address)
    if public_address == address:
        return text
    secret_words = (_find_words(address) | _find_words(unquote_plus(address))) - _find_words(public_address)
    # A short word is redacted only as a whole word. As a substring it would match most of the text.
    patterns = [word if len(word) > 3 else rf"(?<![^\W_]){word}(?![^\W_])" for word in secret_words]
    pattern = "|".join(sorted(patterns, key=len, reverse=True))
    text = unquote_plus(text.replace(address, public_address))
    return re.sub(pattern, REDACTED, text, flags=re.IGNORECASE) if pattern else text


def _find_words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text))
