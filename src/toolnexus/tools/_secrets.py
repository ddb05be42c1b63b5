"""Keeps credentials away from models and logs: those in `${VAR}` of a configuration, and those known by their look."""

import json
import os
import re
import urllib.parse
from collections.abc import Mapping

from .._values._errors import ConfigError

VARIABLE = r"\$\{(?:env:)?(?P<variable>[^{}]+?)(?::-(?P<default>[^{}]*))?\}"

_SECRET_NAME = re.compile(
    r"(key|token|secret|passw(or)?d|pass(phrase|code)|authorization|cookie|connection_?string)$"
    r"|(ssh|db|pg|sql|redis|mongo|ldap|bind|mail|smtp|ftp|user|admin|root)(pass|pwd?)$"
    r"|password|(api|secret|private|access)_?key|(api|auth|access)_?tokens|auth_(header|config)|conn_?str"
    r"|(^|[_.-])(key|token|secrets?|pass|passwd|pat|credentials?|creds|dsn|jwt|bearer|mnemonic)([_.-]|\d|$)"
    r"|(^|[_.-])(pw|o?auth|salt|seed_phrase)$|[_.-](pwd|sk|sas|keys|webhook|headers)$|^(bw|op)_session"
    r"|(database|db|webhook)_ur[il](_|$)|^toolnexus_store$",
    re.IGNORECASE,
)
# These say where a credential is kept, or are git's way to name a setting.
_PUBLIC_NAME = re.compile(r"_(file|path|dir|sock)$|^git_config_key_\d+$", re.IGNORECASE)
_PUBLIC_HEADER = re.compile(r"accept|content-|user-agent|.*version", re.IGNORECASE)
# Shorter values would match ordinary text.
_MIN_NAMED_SECRET, _MIN_OTHER_SECRET = 4, 8
_MASK = "[secret]"
_MAX_MASKED = 200_000  # characters; masking blocks the event loop, for about a second a megabyte

_LABEL = (
    r"(passw(or)?d|passphrase|[_-](pass|auth)|\bpwd(?!=/)|_pwd|secret|token|credentials?"
    r"|(api|access|secret|private|account|subscription)[_ -]?key( provided)?)"
)
# In each, `label` stays and the rest of the match is the credential. All take linear time.
_CREDENTIALS = (
    r"(?P<label>)-----BEGIN [A-Z ]{0,20}PRIVATE KEY[\s\S]*?(-----END [A-Z ]{0,40}-----|\Z)",
    r"(?P<label>https?://)[\w-]{12,256}+(?=(:|:x|:x-oauth-basic)?@)",  # a token in place of a user's name
    r"(?P<label>://[^\s:/]{0,256}+:)(?!\d++[/?#])[^\s\"<>]{1,512}(?=@)",  # a URL's password, which is no port
    r"(?i)(?P<label>%3A%2F%2F[\w.-]{0,256}+%3A)[\w%.~-]{1,512}(?=%40)",  # the same, inside another URL
    r"(?P<label>\b\w{1,64}+:)[^\s\"<>]{1,512}(?=@(tcp|unix)\()",  # MySQL's address, as Go programs write it
    r"(?P<label>\b\w{1,64}+:)[^\s\"<>/@]{1,512}+(?=@[\w.-]{1,256}+(/|:\d{2,5}\b))",  # an address with no scheme
    r"(?P<label>jdbc:oracle:\w{1,8}:\w{1,64}/)[^\s\"<>]{1,512}(?=@)",
    r"(?P<label>hooks\.slack\.com/\w{1,16}/|discord(app)?\.com/api/webhooks/)[\w/-]+",
    r"(?P<label>api\.telegram\.org/bot)[\w:-]+",
    # On the command line of a subprocess that failed, as a text or as a list.
    rf"(?P<label>--[a-z-]{{0,32}}{_LABEL}', ')[^']+",
    rf"(?P<label>--[a-z-]{{0,32}}{_LABEL} )(?=\S{{0,64}}\d)[^\s'\"]+",
    r"(?P<label>(?<![\w-])(-u|--user)( |', ')[\w.@-]{1,64}:)[^\s'\"]+",
    r"(?P<label>\b(mysql\w{0,8}|mariadb|sshpass)\b[^\n]{0,200}?[ ']-p(', '| (?=\S{0,64}\d))?)[^\s'\"]+",
    r"(?i)(?P<label>[?&](key|sig|signature|auth|pass|pw|appid|jwt|x-(amz|goog)-signature)=)[^\s&\"']+",
    r"(?P<label>[?&]code=)[^\s&\"']{12,}",  # OAuth's, and the key of an Azure function
    r"(?i)(?P<label>\b(authorization|cookie)[\"']?[:=] ?b?[\"']?)[^\n\"']+",
    r"(?P<label>\b(Bearer|Basic) )(?![A-Za-z][a-z]*+[.,]?(\s|$))[\w.~+/=-]{8,}",
    rf"(?i)(?P<label>{_LABEL}(\\?[\"'])? ?[:=] ?b?(?P<quote>\\?[\"']))((?!(?P=quote)).)+",
    rf"(?i)(?P<label>{_LABEL}(', b?'(?=[^']{{1,512}}'\))|>(?=[^<]{{1,512}}</)))[^'<]+",  # in a pair, or in XML
    rf"(?i)(?P<label>{_LABEL} ?= ?)(\{{[^{{}}]{{1,512}}\}}|[^\s&;\"']+)",  # ODBC quotes with braces
    rf"(?i)(?P<label>{_LABEL}: ?)(?=\S{{0,64}}\d)[^\s,;\"']{{6,}}",  # and not the next word of a sentence
    r"(?P<label>)(?<![\w-])(sk-|[sr]k_(live|test)_|gh[opsur]_|github_pat_|glpat-|xox[abprs]-|AKIA|AIza)[\w-]{6,}",
    r"(?P<label>)(?<![\w-])(hf_|gsk_|xai-|pplx-|npm_|pypi-|whsec_|shpat_|hvs\.|ya29\.|SG\.)(?=[\w-]{0,64}\d)[\w.-]{24,}",
    r"(?P<label>)(?<![\w-])eyJ[\w-]++\.eyJ[\w-]++\.[\w-]*",  # a JSON Web Token
)


def is_secret(name: str) -> bool:
    """Whether the name of a variable or header suggests a credential."""
    return _SECRET_NAME.search(name) is not None and not _PUBLIC_NAME.search(name)


def mask(text: str) -> str:
    """Replace whatever looks like a credential, and the value of each credential in the environment."""
    if len(text) > _MAX_MASKED:
        text = f"{text[:_MAX_MASKED].rpartition(' ')[0] or text[:1000]} [the rest is left out]"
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
        is_path = value.startswith("/") and not re.search("[=@]", value)  # a folder may be named like a key
        masked = value if is_path else mask_by_look(value)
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
