"""Lets a request in only with the token and within its size limit, before any of its body is read.

The token travels in a header and never in a cookie. Browsers send a cookie to every port of a host and on behalf of
other sites, whereas only a script of the page's own origin can add this header.
"""

import hmac
import os
import re
import secrets
from pathlib import Path

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.api.http.problems import refusal
from paceline.api.http.uploads import MAX_UPLOAD
from paceline.models.errors import InputError
from paceline.models.home import home
from paceline.search.spec.parsing import MAX_BYTES

_MULTIPART_FRAMING = 4096


def token_file() -> Path:
    return home() / "token"


def service_token() -> str:
    """`PACELINE_TOKEN`, or else the one in the token file, which the first start writes."""
    return os.environ.get("PACELINE_TOKEN", "").strip() or kept_token(token_file())


def kept_token(path: Path) -> str:
    """The token in a file that only its owner can read. Makes both if there is none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        if path.stat().st_mode & 0o077:
            raise InputError(f"others can read or write {path}; delete it to get a new token")
        if not (token := file.read().strip()):
            file.write(token := secrets.token_hex(32))
    return token


def is_public(path: str) -> bool:
    """The health check, and the page's own code, which is the sign-in and holds no data."""
    return path in ("/healthz", "/") or path.startswith("/static/")


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        known = scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode("latin-1"), self._token)
        if not known and not is_public(scope["path"]):
            cause = "send the service's token as `Authorization: Bearer TOKEN`"
            return await refusal(401, cause, headers={"WWW-Authenticate": "Bearer"})(scope, receive, send)

        upload = re.fullmatch(r"/datasets|/studies/[^/]+/predict", scope["path"])
        left = MAX_UPLOAD + _MULTIPART_FRAMING if upload else MAX_BYTES
        excess = f"the request is larger than {f'{MAX_UPLOAD >> 20} MiB' if upload else f'{MAX_BYTES >> 10} KiB'}"
        if int(headers.get("content-length", 0)) > left:
            return await refusal(413, excess)(scope, receive, send)

        async def receive_within_limit() -> Message:
            nonlocal left
            message = await receive()
            left -= len(message.get("body", b""))
            if left < 0:
                raise HTTPException(413, excess)
            return message

        await self._app(scope, receive_within_limit, send)
