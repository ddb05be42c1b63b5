"""Keeps credentials away from models and logs: those in `${VAR}` of a configuration, and those known by their look."""

import json
import os
import re
import urllib.parse
from collections.abc import Mapping

from .._base._errors import ConfigError

VARIABLE = r"\$\{(?:env:)?(?P<variable>[^{}]+?)(?::-(?P<default>[^{}]*))?\}"

_SECRET_NAME = re.compile(
    r"(key|token|secret|passw(or)?d|pass(phrase|code)|authorization|cookie|connection_?string)$"
    r"|(ssh|db|pg|sql|mail|smtp|ftp|user|admin|root)pass$"
    r"|(^|[_.-])(key|apikey|token|secrets?|pass|passw(or)?d|pat|credentials?|creds|dsn|jwt)([_.-]|\d|$)"
    r"|[_.-](pwd|pw|auth|keys|webhook)$|(database|db|webhook)_ur[il](_|$)|^toolnexus_store$",
    re.IGNORECASE,
)
# These say where a credential is kept, or are git's way to name a setting.
_PUBLIC_NAME = re.compile(r"_(file|path|dir|sock)$|^git_config_key_\d+$", re.IGNORECASE)
_PUBLIC_HEADER = re.compile(r"accept|content-|user-agent|.*version", re.IGNORECASE)
# Shorter values would match ordinary text.
_MIN_NAMED_SECRET, _MIN_OTHER_SECRET = 4, 8
_MASK = "[secret]"

_LABEL = r"(passw(or)?d|passphrase|[_-]pass|(?<=[;_])pwd|secret|token|(api|access|secret|private|account)[_-]?key)"
# In each, `label` stays and the rest of the match is the credential. All take linear time.
_CREDENTIALS = (
    r"(?P<label>)-----BEGIN [A-Z ]{0,20}PRIVATE KEY[\s\S]*?(-----END [A-Z ]{0,40}-----|\Z)",
    r"(?P<label>://[^\s:/@]{0,256}+:)(?!\d++[/?#])[^\s\"<>]{1,512}(?=@)",  # a URL's password, which is no port
    r"(?P<label>https?://)[\w-]{20,256}+(?=@)",  # a token in place of a user's name
    r"(?P<label>\b\w{1,64}+:)[^\s\"<>]{1,512}(?=@(tcp|unix)\()",  # MySQL's address, as Go programs write it
    r"(?P<label>jdbc:oracle:\w{1,8}:\w{1,64}/)[^\s\"<>]{1,512}(?=@)",
    r"(?P<label>hooks\.slack\.com/\w{1,16}/|discord(app)?\.com/api/webhooks/)[\w/-]+",
    r"(?P<label>api\.telegram\.org/bot)[\w:-]+",
    # On the command line of a subprocess that failed, as a text or as a list.
    rf"(?P<label>--[a-z-]{{0,32}}{_LABEL}', ')[^']+",
    rf"(?P<label>--[a-z-]{{0,32}}{_LABEL} )(?=\S{{0,64}}\d)[^\s'\"]+",
    r"(?P<label>(?<![\w-])(-u|--user)( |', ')[\w.@-]{1,64}:)[^\s'\"]+",
    r"(?i)(?P<label>[?&](key|sig|signature|auth|x-amz-signature|x-amz-credential)=)[^\s&\"']+",
    r"(?i)(?P<label>\b(authorization|cookie)[\"']?[:=] ?b?[\"']?)[^\n\"']+",
    r"(?P<label>\b(Bearer|Basic) )(?![A-Za-z][a-z]*+[.,]?(\s|$))[\w.~+/=-]{8,}",
    rf"(?i)(?P<label>{_LABEL}[\"']? ?[:=] ?b?(?P<quote>[\"']))((?!(?P=quote)).)+",
    rf"(?i)(?P<label>{_LABEL} ?= ?)[^\s&;\"']+",
    rf"(?i)(?P<label>{_LABEL}: ?)(?=\S{{0,64}}\d)[^\s,;\"']{{6,}}",  # and not the next word of a sentence
    r"(?P<label>)(?<![\w-])(sk-|[sr]k_(live|test)_|gh[opsur]_|github_pat_|glpat-|xox[abprs]-|AKIA|AIza)[\w-]{6,}",
    r"(?P<label>)(?<![\w-])eyJ[\w-]++\.eyJ[\w-]++\.[\w-]*",  # a JSON Web Token
)


def is_secret(name: str) -> bool:
    """Whether the name of a variable or header suggests a credential."""
    return _SECRET_NAME.search(name) is not None and not _PUBLIC_NAME.search(name)


def mask(text: str) -> str:
    """Replace whatever looks like a credential, and the value of each credential in the environment."""
    known = Secrets()
    for name, value in os.environ.items():
        known.note(name, value)
    return mask_by_look(known.hide(text, shortest=_MIN_OTHER_SECRET))


def mask_by_look(text: str) -> str:
    for pattern in _CREDENTIALS:
        text = re.sub(pattern, rf"\g<label>{_MASK}", text)
    return text


def environment_without_secrets() -> dict[str, str]:
    """The environment for a model's command. `TOOLNEXUS_PASS_ENV` names the credentials that it may have."""
    passed = os.environ.get("TOOLNEXUS_PASS_ENV", "").replace(",", " ").split()
    kept = {}
    for name, value in os.environ.items():
        masked = mask_by_look(value)
        if name in passed or (masked == value and not is_secret(name)):
            kept[name] = value
        elif name.startswith("GIT_CONFIG_VALUE_"):  # git refuses to run if one of these is missing
            kept[name] = masked
    return kept


class Secrets:
    """Remembers the credentials that pass through it, in order to hide them wherever they come back."""

    def __init__(self) -> None:
        self._values: set[str] = set()

    def expand(self, text: str, variables: Mapping[str, str] = os.environ) -> str:
        """Fill in `${VAR}`, `${env:VAR}` and `${VAR:-default}`. An unset variable raises `ConfigError`."""

        def value(match: re.Match[str]) -> str:
            name, default = match["variable"], match["default"]
            found = variables.get(name) if default is None else variables.get(name) or default
            if found is None:
                raise ConfigError(f"${{{name}}} is not set; only environment variables can be filled in")
            self.note(name, found)
            return found

        return re.sub(VARIABLE, value, text)

    def note(self, name: str, value: str) -> None:
        if is_secret(name) and len(value) >= _MIN_NAMED_SECRET:
            self._values.add(value)

    def header(self, name: str, value: str) -> str:
        """Check a header's value, and take it for a secret unless the header is a well-known public one."""
        value = value.strip()
        if not (value.isascii() and value.isprintable()):
            raise ConfigError(f"the value of header {name!r} has a line break or another character that no header can")
        if not _PUBLIC_HEADER.match(name):
            shortest = _MIN_NAMED_SECRET if is_secret(name) else _MIN_OTHER_SECRET
            parts = [value, *re.split(r"[ ;,=]+", value)[1:]]  # also what follows "Bearer " or "session="
            self._values.update(part for part in parts if len(part) >= shortest)
        return value

    def hide(self, text: str, *, shortest: int = 0) -> str:
        for value in sorted((value for value in self._values if len(value) >= shortest), key=len, reverse=True):
            for form in (value, json.dumps(value)[1:-1], value.replace("/", "\\/"), urllib.parse.quote(value, safe="")):
                text = text.replace(form, _MASK)
        return text
