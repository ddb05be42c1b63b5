"""Which files hold credentials. The search worker loads this file too, so it imports nothing of toolnexus."""

import os
import re

# Credentials in the home folder. The sandbox hides these, and the file tools know them wherever they are.
IN_HOME = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".oci", ".password-store", ".mozilla", ".terraform.d"),
    *(".config/gcloud", ".config/gh", ".config/hub", ".config/glab-cli", ".config/op", ".config/rclone"),
    *(".config/google-chrome", ".config/chromium", ".config/git/credentials", ".config/sops", ".config/doctl"),
    *(".local/share/keyrings", ".local/share/toolnexus", ".docker/config.json", ".m2/settings.xml"),
    *(".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials", ".cache/huggingface/token"),
    *(".claude.json", ".claude/.credentials.json", ".codex/auth.json", ".bash_history", ".zsh_history"),
    *(".psql_history", ".mysql_history", ".python_history", ".local/share/fish/fish_history", ".huggingface"),
    *(
        ".kaggle",
        ".gradle/gradle.properties",
        ".config/github-copilot",
        ".config/stripe",
        ".config/pip",
        ".config/containers/auth.json",
    ),
    *(".gemini/oauth_creds.json", ".config/pypoetry/auth.toml", ".config/wrangler", ".fly"),
)

_PATH = re.compile(
    r"/(\.env[^/]*|[^/]+\.env(\.(local|dev|development|staging|prod|production))?|env\.local|\.flaskenv|\.dev\.vars"
    r"|[._]netrc|\.(npmrc|pypirc|pgpass|my\.cnf|htpasswd|s3cfg|boto|dockercfg|terraformrc|databrickscfg|authinfo)"
    r"|\.git-credentials|\.vault-token|\.pg_service\.conf|kubeconfig|id_(rsa|dsa|ecdsa|ed25519)[^/.]*"
    r"|(pip|rclone)\.conf|wp-config\.php|(auth|token|local\.settings)\.json|\.secrets?|credentials"
    r"|\.?(secrets?|credentials)(\.[^/.]+)?\.(json|ya?ml|toml|ini|env|txt|csv|properties)"
    r"|(client_secret|service[-_]?account)[^/]*\.(json|ya?ml|toml|ini|env)|\.?secrets/[^/.]+(\.(txt|json|ya?ml))?"
    r"|[^/]+\.(pem|key|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|tfvars(\.json)?|tfstate(\.backup)?)"
    r"|\.hg/hgrc|\.git/((modules|worktrees)/.+/)?config(\.worktree)?)(~|\.(bak|old|orig))?$"
    rf"|/({'|'.join(map(re.escape, IN_HOME))})(/|$)",
    re.IGNORECASE,
)
_EXAMPLE = re.compile(r"(^|[._-])(example|sample|template|tmpl|dist)s?([._-]|$)|\.pub$", re.IGNORECASE)
# A program that only mentions the first line has no key after it. In JSON the line ends with \n, written out.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----(\s|\\[rn]){1,40}\w")
_START_BYTES = 8192


def has_secret_name(path: str) -> bool:
    """Whether an absolute path is named as files with credentials are, or is a link to such a file."""
    paths = (path, os.path.realpath(path)) if os.path.islink(path) else (path,)
    return any(_PATH.search(each) and not _EXAMPLE.search(os.path.basename(each)) for each in paths)


def holds_secrets(path: str) -> bool:
    """Whether a file is named as files with credentials are, or has a private key near its start. This call blocks."""
    if has_secret_name(os.path.abspath(path)):
        return True
    database = re.sub(r"-(wal|shm|lock)$", "", os.path.realpath(path))
    if not os.path.isfile(path) or os.path.exists(f"{database}-shm"):  # closing an open store would drop its locks
        return False
    try:
        with open(path, "rb") as file:
            return _PRIVATE_KEY.search(file.read(_START_BYTES)) is not None
    except OSError:  # then nobody reads it
        return False
