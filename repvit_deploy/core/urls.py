"""Recognize stream URLs, and remove their credentials."""

import os
import re

# `Path(url)` collapses the two slashes. A single letter before the colon is a Windows drive.
_URL_PATTERN = re.compile(r"\s*(?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]+)://?(?P<location>.*)", re.DOTALL)


def parse_url(source: object) -> str | None:
    """Return `source` as a URL with a lowercase scheme, or None if it is not a URL."""
    if not isinstance(source, str | os.PathLike):
        return None
    match = _URL_PATTERN.match(os.fspath(source))
    if match is None or os.path.lexists(source):
        return None
    return f"{match['scheme'].lower()}://{match['location'].rstrip()}"


def redact_url(url: str) -> str:
    """Return the scheme, host, port and path of `url`, without any part that can hold a credential."""
    scheme, _, location = url.partition("://")
    authority = re.split(r"[/?#]", location)[0]
    remainder = location[len(authority) :]
    if "@" in remainder:  # a password can have an unescaped / ? or #, so the start of the host is ambiguous
        return f"{scheme}://***"
    host = authority.rpartition("@")[2]
    path = re.split(r"[?#;\s]", remainder)[0]
    # An RTMP path ends in the stream key, and some cameras take /user=NAME&password=PASSWORD.
    if scheme.startswith("rtmp") or "=" in path:
        path = "/***"
    return f"{scheme}://{host}{path}"
