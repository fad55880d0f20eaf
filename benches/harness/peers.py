"""The other proxies. Each ends TLS, adds the key, verifies the origin, keeps connections and logs each request."""

import itertools
import os
from pathlib import Path

from lab import API_PORT, CIPHER, EVENTS_PORT, GROUP, PASSED_PORT, PROXY_CORE, Lab, Proxy

PORTS = itertools.count(8000)


def nginx(lab: Lab) -> Proxy:
    port, events_port = next(PORTS), next(PORTS)
    config = f"""
        access_log nginx.log; proxy_http_version 1.1; proxy_buffering off; proxy_buffer_size 64k; proxy_buffers 8 64k;
        proxy_set_header Host api.test; proxy_set_header Connection "";
        proxy_set_header Authorization "Bearer {lab.key}";
        proxy_ssl_verify on; proxy_ssl_trusted_certificate ca.pem; proxy_ssl_protocols TLSv1.3;
        proxy_ssl_name api.test; proxy_ssl_server_name on;
        upstream origin {{ server 127.0.0.1:{API_PORT}; keepalive 128; keepalive_requests 1000000000; }}
        server {{ listen {port} ssl http2; location / {{ proxy_pass https://origin; }} }}
        server {{ listen {events_port} ssl; location / {{ proxy_pass https://127.0.0.1:{EVENTS_PORT}; }} }}"""
    pid = lab.nginx(f"nginx-{port}", PROXY_CORE, port, config)
    return Proxy("nginx", port, pid, lab.shell([]), events_port=events_port)


def haproxy(lab: Lab) -> Proxy:
    port, passed_port = next(PORTS), next(PORTS)
    Path("api-and-key.pem").write_text(Path("api.pem").read_text() + Path("api.key").read_text())
    Path("haproxy.conf").write_text(
        f"""global
            nbthread 1
            maxconn 2000
            log stdout format raw local0
            ssl-default-bind-ciphersuites {CIPHER}
            ssl-default-bind-curves {GROUP}
            ssl-default-bind-options no-tls-tickets
        defaults
            log global
            timeout connect 30s
            timeout client 1h
            timeout server 1h
        listen intercepted
            mode http
            option httplog
            bind :{port} ssl crt api-and-key.pem alpn h2,http/1.1
            http-request set-header Authorization "Bearer {lab.key}"
            http-reuse always
            server origin 127.0.0.1:{API_PORT} ssl verify required ca-file ca.pem verifyhost api.test
        listen passed
            mode tcp
            option tcplog
            option splice-request
            option splice-response
            bind :{passed_port}
            server origin 127.0.0.1:{PASSED_PORT}\n"""
    )
    pid = lab.serve("haproxy", [*PROXY_CORE, "haproxy", "-db", "-f", "haproxy.conf"], port)
    return Proxy("HAProxy", port, pid, lab.shell([]), passed_port=passed_port)


def squid(lab: Lab) -> Proxy:
    """As an accelerator, which spares it the minting of certificates."""
    port, here = next(PORTS), lab.folder
    Path("api.key").chmod(0o644)
    Path("squid.log").touch()
    Path("squid.log").chmod(0o666)
    Path("squid.conf").write_text(
        f"""https_port {port} accel tls-cert={here}/api.pem tls-key={here}/api.key
        cache_peer 127.0.0.1 parent {API_PORT} 0 no-query no-digest originserver tls tls-cafile={here}/ca.pem \\
            ssldomain=api.test
        request_header_add Authorization "Bearer {lab.key}" all
        http_access allow all
        cache deny all
        access_log stdio:{here}/squid.log
        cache_log /dev/null
        pid_filename none
        netdb_filename none
        pinger_enable off
        visible_hostname bench
        max_filedescriptors 1024\n"""
    )
    command = ["squid", "-N", "-d", "1", "-n", f"bench{lab.key.encode().hex()[:16]}", "-f", f"{here}/squid.conf"]
    return Proxy("Squid", port, lab.serve("squid", [*PROXY_CORE, *command], port), lab.shell([]))


def mitmproxy(lab: Lab) -> Proxy:
    port = next(PORTS)
    command = [
        f"{os.environ['CELLGATE_TOOLS']}/mitmproxy/bin/mitmdump",
        *("--mode", f"reverse:https://api.test@{port}", "--modify-headers", f"|~q|Authorization|Bearer {lab.key}"),
        *("--set", f"confdir={lab.folder}/mitmproxy", "--set", "ssl_verify_upstream_trusted_ca=ca.pem"),
    ]
    return Proxy("mitmproxy", port, lab.serve("mitmproxy", [*PROXY_CORE, *command], port), lab.shell([]))
