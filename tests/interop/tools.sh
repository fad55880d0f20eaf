# shellcheck shell=bash
# Installers for the programs that tests and benchmarks need. Each does nothing if it has been done.

# Outside the checkout and the home directory, where uid 65534 can read it.
export CELLGATE_TOOLS=${CELLGATE_TOOLS:-/opt/cellgate-tools}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# from_debian PACKAGE...
from_debian() {
    local package missing=()
    for package in "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    as_root apt-get -qq -o DPkg::Lock::Timeout=300 update
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "${missing[@]}" >/dev/null
}

# from_conda NAME PACKAGE...: into $CELLGATE_TOOLS/NAME
from_conda() {
    needs_installing "$@" || return 0
    micromamba create -q -y -p "$CELLGATE_TOOLS/$1" --override-channels -c conda-forge "${@:2}" >/dev/null
    mark_installed "$@"
}

# from_pypi NAME PACKAGE...: into a virtual environment of the system's Python, $CELLGATE_TOOLS/NAME
from_pypi() {
    needs_installing "$@" || return 0
    from_debian python3-venv
    /usr/bin/python3 -m venv "$CELLGATE_TOOLS/$1"
    "$CELLGATE_TOOLS/$1/bin/pip" install -q --disable-pip-version-check "${@:2}"
    mark_installed "$@"
}

# from_npm NAME PACKAGE...: into the global prefix $CELLGATE_TOOLS/NAME
from_npm() {
    needs_installing "$@" || return 0
    command -v npm >/dev/null || from_debian npm
    npm install --global --loglevel error --no-fund --no-audit --prefix "$CELLGATE_TOOLS/$1" "${@:2}"
    mark_installed "$@"
}

# unpacked_from_debian NAME PACKAGE...: with whatever they lack, into $CELLGATE_TOOLS/NAME/root.
# For packages that would start a service, change the boot loader or displace another if installed.
unpacked_from_debian() {
    needs_installing "$@" || return 0
    local folder=$CELLGATE_TOOLS/$1 package lacking
    mkdir -p "$folder/packages"
    as_root apt-get -qq -o DPkg::Lock::Timeout=300 update
    mapfile -t lacking < <(apt-get -s --no-install-recommends install "${@:2}" | awk '$1 == "Inst" { print $2 }')
    (cd "$folder/packages" && apt-get -qq download "${@:2}" "${lacking[@]}" 2>/dev/null)
    for package in "$folder"/packages/*.deb; do
        dpkg -x "$package" "$folder/root"
    done
    rm -r "$folder/packages"
    mark_installed "$@"
}

# unpacked_from_release NAME RELEASE PACKAGE...: just these, from another release of Debian, into the same place.
# With ARCHITECTURE set, they are that architecture's.
unpacked_from_release() {
    needs_installing "$@" || return 0
    from_debian debian-archive-keyring
    local folder=$CELLGATE_TOOLS/$1 package
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$folder/apt/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$folder/apt/lists" -o "Dir::Cache=$folder/apt"
        -o "APT::Architecture=${ARCHITECTURE:-$(dpkg --print-architecture)}")
    mkdir -p "$folder/apt/lists/partial"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian $2 main" \
        >"$folder/apt/sources.list"
    "${apt[@]}" update
    (cd "$folder/apt" && "${apt[@]}" download "${@:3}" 2>/dev/null)
    for package in "$folder"/apt/*.deb; do
        dpkg -x "$package" "$folder/root"
    done
    rm -r "$folder/apt"
    mark_installed "$@"
}

# All that the interop suite drives.
install_clients_and_servers() {
    local script
    for script in tests/interop/install/*.sh; do
        # shellcheck source=/dev/null
        source "$script"
    done
}

# The bin folder of everything installed, as a PATH.
tool_path() {
    local folders=("$CELLGATE_TOOLS"/*/bin) IFS=:
    echo "${folders[*]}"
}

needs_installing() {
    [ "$(cat "$CELLGATE_TOOLS/$1.installed" 2>/dev/null)" != "$*" ] || return 1
    [ -w "$CELLGATE_TOOLS" ] || as_root install -d -m 755 -o "$(id -u)" "$CELLGATE_TOOLS"
    rm -rf "${CELLGATE_TOOLS:?}/$1"
    echo "installing ${*:2}" >&2
}

mark_installed() {
    echo "$*" >"$CELLGATE_TOOLS/$1.installed"
}
