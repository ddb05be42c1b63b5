# Debian's Chromium and Firefox, which the console's tests drive. They find both on the PATH.
{ command -v chromium && command -v firefox-esr; } >/dev/null || {
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium firefox-esr fonts-dejavu-core
}
