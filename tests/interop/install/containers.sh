# shellcheck shell=bash
from_debian busybox-static containernetworking-plugins cpio curl iproute2 jq openssl podman runc systemd
from_conda cluster etcd kubernetes-client=1.34 kubernetes-node=1.34 kubernetes-server=1.34
from_conda helm kubernetes-helm
from_pypi kubernetes kubernetes-validate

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

unpacked_from_debian docker docker.io containerd
unpacked_from_debian qemu qemu-system-x86 qemu-system-data seabios linux-image-cloud-amd64

# unpacked_from_release NAME RELEASE PACKAGE...: just these, from another release of Debian, into the same place.
unpacked_from_release() {
    needs_installing "$@" || return 0
    from_debian debian-archive-keyring
    local folder=$CELLGATE_TOOLS/$1 package
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$folder/apt/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$folder/apt/lists" -o "Dir::Cache=$folder/apt")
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

# A Docker that can keep its images in containerd.
unpacked_from_release newer-docker trixie containerd docker-cli docker.io
