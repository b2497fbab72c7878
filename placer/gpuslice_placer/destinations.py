"""An entry under `notify` in the config, and the one place that calls Apprise.

A URL holds secrets, and Apprise's log and exceptions quote it. So neither leaves this module: a failure is described
only by one of the fixed phrases here. Apprise is imported on first use, so a placer without `notify` never loads it.
"""

import logging
import re
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, SecretStr, model_validator

from gpuslice_placer.engine.model.notifications import Event
from gpuslice_shared.spec.fields import CONTROL, AnyCase, InputModel, KeyProblem, Many

if TYPE_CHECKING:
    from apprise import NotifyBase

_USER = "{user}"
_URL = re.compile(r"(?P<scheme>[A-Za-z0-9]{1,20})://(?:[^/?]*@)?(?P<host>[^/?]*)")
# Apprise decodes a URL before it splits it into recipients, so quoting a comma or an @ would not make it harmless.
_PLAIN_NAME = re.compile(r"\w[\w-]*(\.[\w-]+)*", re.ASCII)
_MAIL_SCHEMES = ("mailto", "mailtos")
_WEBHOOK_SCHEMES = ("json", "jsons", "form", "forms", "xml", "xmls")
# These services pass text on as it is. Any other may be a chat that finds mentions and links even in plain text.
_LITERAL_SCHEMES = (*_MAIL_SCHEMES, *_WEBHOOK_SCHEMES)
_CHAT_SYNTAX = re.compile(r"@|<|\](?=\()|:(?=//)")
_ZERO_WIDTH_SPACE = "\u200b"
# What to say of a failure, by what Apprise has logged. The first match counts.
_CAUSES = (
    (r"error=([1-5]\d\d)\b", r"the server answered with HTTP status \1"),
    (r"\(([45]\d\d), b?['\"]", r"the mail server answered with code \1"),
    (r"Connection refused", "the connection was refused"),
    (r"timed out", "the server did not answer in time"),
    (r"Name or service not known|name resolution", "the server's name was not found"),
    (r"CERTIFICATE_VERIFY_FAILED", "the server's certificate is not trusted"),
    (r"\[SSL|STARTTLS", "TLS could not be set up"),
    (r"no .*(recipients|targets)", "the URL names no valid recipient"),
)
_logged: ContextVar[list[str] | None] = ContextVar("logged", default=None)


class Destination(InputModel):
    """An Apprise URL, and the events that are sent to it."""

    on: Annotated[Many[Annotated[Event, AnyCase]], Field(min_length=1, max_length=16)]
    to: SecretStr

    @property
    def scheme(self) -> str:
        """The start of the URL, which is all of it that may be shown."""
        return self.to.get_secret_value().partition(":")[0].lower()

    @property
    def per_user(self) -> bool:
        """Whether each user has an address of their own here."""
        return _USER in self.to.get_secret_value()

    def refusal(self, user: str) -> str | None:
        """Return why the user can have no address here, or None."""
        if self.per_user and self._in_url(user) is None:
            return (
                f"the name {user!r} cannot stand for {_USER}, which takes only ASCII letters, digits and . _ -, "
                "and an @DOMAIN only in a webhook or where the mail goes to that domain"
            )
        return None

    def _in_url(self, user: str) -> str | None:
        """Return the text that stands for {user}, or None if no text is safe.

        A name such as ann@corp.example must not choose where mail goes, nor be taken for the ann of another domain.
        """
        name, at, domain = user.partition("@")
        if not _PLAIN_NAME.fullmatch(name) or (at and not _PLAIN_NAME.fullmatch(domain)):
            return None
        if not at:
            return name
        if self.scheme in _WEBHOOK_SCHEMES:
            return f"{name}%40{domain}"
        own_domain = re.compile(rf"(@|%40){re.escape(domain)}($|[&,/?])", re.IGNORECASE)
        _, *after_each = self.to.get_secret_value().split(_USER)
        return name if self.scheme in _MAIL_SCHEMES and all(map(own_domain.match, after_each)) else None

    def send(self, user: str, subject: str, body: str) -> str | None:
        """Send plain text, and return why that failed, or None. This blocks, and any thread may call it."""
        if refusal := self.refusal(user):
            return refusal
        subject = CONTROL.sub(" ", subject).replace("=?", "= ?")  # A mail reader would decode the text after `=?`.
        body = "\n".join(CONTROL.sub(" ", line) for line in body.split("\n"))
        if self.scheme not in _LITERAL_SCHEMES:
            subject, body = (_CHAT_SYNTAX.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text) for text in (subject, body))
        logged: list[str] = []
        _logged.set(logged)
        try:
            service = self._service(user)
            # Given the format, Apprise escapes the text for a service that takes HTML or Markdown.
            if service and service.notify(title=subject, body=body, body_format="text"):
                return None
        except Exception as error:  # Each of Apprise's many plugins has failures of its own.
            logged.append(str(error))
        for pattern, phrase in _CAUSES:
            if found := re.search(pattern, "\n".join(logged)):
                return found.expand(phrase)
        return "Apprise could not deliver it; `apprise -vv -b test URL` shows why"

    def _service(self, user: str) -> "NotifyBase | None":
        """Return Apprise's plugin for the user's URL, or None if it rejects the URL."""
        _divert_logs()
        from apprise import Apprise, AppriseAsset

        asset = AppriseAsset(app_id="gpuslice", app_desc="gpuslice", app_url="", image_url_mask="", image_url_logo="")
        try:
            return Apprise.instantiate(self.to.get_secret_value().replace(_USER, self._in_url(user) or ""), asset)
        except Exception:  # A plugin's parser may raise anything, with the URL in its message.
            return None

    @model_validator(mode="before")
    @classmethod
    def _plain_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        # Tools that follow YAML 1.1, such as Ansible, read the key `on` as a boolean and write it back as `true`.
        data = {"on" if str(key).lower() == "true" else key: value for key, value in data.items()}
        # Between braces a comma ends the URL, and the usual error would quote the rest of it as an unknown key.
        if any(key not in ("on", "to") for key in data):
            raise ValueError("has only the keys `on` and `to`; if the URL has a comma, put it in quotes")
        return data

    @model_validator(mode="after")
    def _usable(self) -> Self:
        url = self.to.get_secret_value()
        parts = _URL.match(url)
        if not parts:
            raise KeyProblem("to", "must be an Apprise URL, such as mailto://… or slack://…")
        if re.search(r"\{ *\w+ *\}", url.replace(_USER, "")):
            raise KeyProblem("to", f"may have no placeholder but {_USER}; write other braces as %7B and %7D")
        if _USER in parts["host"]:
            raise KeyProblem("to", f"cannot have {_USER} in its host, since a user's name must not choose the server")
        if self.per_user and set(self.on) != {"requested"}:
            raise KeyProblem("to", f"has {_USER}, which only `requested` fills in; give the other events another entry")
        if not self._service("user"):
            raise KeyProblem("to", "is not a URL that Apprise accepts; `apprise -vv --dry-run URL` shows why")
        return self


class _Collector(logging.Handler):
    """Keeps the log of the present call of `Destination.send` in memory."""

    def emit(self, record: logging.LogRecord) -> None:
        if (logged := _logged.get()) is not None:
            logged.append(record.getMessage())


@cache
def _divert_logs() -> None:
    """Keep what Apprise and its HTTP libraries log out of the placer's log."""
    for name in ("apprise", "urllib3", "oauthlib", "requests_oauthlib"):
        logger = logging.getLogger(name)
        logger.propagate = False
        logger.addHandler(_Collector())
    logging.getLogger("apprise").setLevel(logging.DEBUG)  # It gives a socket's error only at this level.
