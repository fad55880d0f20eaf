# shellcheck shell=bash
from_debian busybox-static containernetworking-plugins cpio curl iproute2 jq openssl podman runc systemd
from_conda cluster etcd kubernetes-client=1.34 kubernetes-node=1.34 kubernetes-server=1.34
from_conda helm kubernetes-helm
from_pypi kubernetes kubernetes-validate

unpacked_from_debian docker docker.io containerd
unpacked_from_debian qemu qemu-system-x86 qemu-system-data seabios linux-image-cloud-amd64

# A Docker that can keep its images in containerd.
unpacked_from_release newer-docker trixie containerd docker-cli docker.io
