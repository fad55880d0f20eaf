# shellcheck shell=sh
# Sets this shell up for its cell. Where /etc can be written, later logins and the system's trust store too.

cellgate_begin() {
    if [ -w /etc ]; then
        cellgate_folder=/etc/cellgate
        (umask 022 && mkdir -p "$cellgate_folder")
    else
        cellgate_folder=$(mktemp -d)
    fi
}

cellgate_file() {
    (umask 022 && printf %s "$2" >"$cellgate_folder/$1")
}

cellgate_home_file() {
    [ -w "${HOME:-}" ] && [ ! -e "$HOME/$1" ] || return 0
    mkdir -p "$(dirname "$HOME/$1")" && printf %s "$2" >"$HOME/$1"
}

cellgate_install() (
    umask 022
    mkdir -p /etc/profile.d && ln -sf /etc/cellgate/env /etc/profile.d/cellgate.sh || exit
    if [ -s /etc/cellgate/known_hosts ] && [ -d /etc/ssh ]; then
        cp /etc/cellgate/known_hosts /etc/ssh/ssh_known_hosts2 || exit
    fi
    if [ -w /usr/local/share/ca-certificates ] && command -v update-ca-certificates; then
        cp /etc/cellgate/ca.pem /usr/local/share/ca-certificates/cellgate.crt && update-ca-certificates
    elif [ -w /etc/pki/ca-trust/source/anchors ] && command -v update-ca-trust; then
        cp /etc/cellgate/ca.pem /etc/pki/ca-trust/source/anchors/cellgate.pem && update-ca-trust
    fi
)

cellgate_finish() {
    cellgate_file env "cellgate_folder='$cellgate_folder'; . '$cellgate_folder/variables'
" || return
    # shellcheck source=/dev/null
    . "$cellgate_folder/env"
    [ "$cellgate_folder" != /etc/cellgate ] || cellgate_install >/dev/null
}
