//! Servers that curl accepts directly. cellgate does too, or else gives the true cause and a remedy that works.

use cellgate_lab::{Finished, Lab, allow};

const SAN: &str = "-addext subjectAltName=DNS:api.test";
const NEW_KEY: &str = "-newkey rsa:2048 -nodes -subj /CN=api.test";

fn shell(lab: &Lab, script: &str) -> Finished {
    Finished::of(lab.command("sh").args(["-ec", script]))
}

async fn each_server_is_trusted_or_refused_for_its_true_cause(lab: Lab) {
    let signed = |extra: &str| {
        format!(
            "openssl req -new -key key.pem -subj /CN=api.test {SAN} | \
             openssl x509 -req -CA root.pem -CAkey root.key {extra} -out cert.pem"
        )
    };
    let own =
        |extra: &str| format!("openssl req -x509 -key key.pem -subj /CN=api.test {extra} -out cert.pem");
    let good = signed("-copy_extensions copy");
    let expired = signed("-copy_extensions copy -days 0") + "; sleep 2";
    shell(&lab, &format!("openssl req -x509 {NEW_KEY} -subj /CN=root -keyout root.key -out root.pem; openssl genrsa -out key.pem 2048")).ok();

    // How its certificate is made, what is trusted, the server's options, whether curl takes it, and what cellgate says.
    for (port, (certificate, trusted, options, curl_accepts, said)) in (2000..).zip([
        (&good, "root.pem", "", true, "s_server"),
        (&good, "cert.pem", "", true, "s_server"),
        (&own(SAN), "cert.pem", "", true, "s_server"),
        (&good, "root.pem", "-tls1_2", true, "s_server"),
        (&own(SAN), "root.pem", "", false, "add that very certificate under `[upstream] ca_files`"),
        (
            &own("-addext subjectAltName=DNS:other.test"),
            "cert.pem",
            "",
            false,
            "only valid for DnsName(\\\"other.test",
        ),
        (&expired, "cert.pem", "", false, "Renew it"),
        (&own(""), "cert.pem", "", true, "only in the Common Name"),
        (&signed(""), "root.pem", "", true, "only in the Common Name"),
        (&good, "root.pem", "-tls1_2 -cipher AES128-SHA256", true, "old ciphers"),
        (&good, "root.pem", "-tls1_2 -cipher ECDHE-RSA-AES128-SHA", true, "old ciphers"),
        (&good, "root.pem", "-Verify 1", false, "wants a client certificate"),
    ]) {
        shell(&lab, &format!("{certificate}; cp {trusted} ../home/trusted.pem")).ok();
        let serve = format!("s_server -quiet -www -accept {port} -cert cert.pem -key key.pem {options}");
        let _server = lab.serve(lab.command("openssl").args(serve.split_whitespace()), port).await;
        let curl = format!("curl -sS https://api.test:{port}/");
        let case = format!("{certificate} trusting {trusted} with `{options}`");
        let in_a_cell = |rule: &str| {
            let rule = allow(&format!("programs = ['curl']\nhosts = ['api.test']\nports = [{port}]\n{rule}"));
            let mut run = lab.run_command(&rule);
            lab.write(
                "work/policy.toml",
                format!("version = 1\n[upstream]\nca_files = ['~/trusted.pem']\n{rule}"),
            );
            Finished::of(run.args(curl.split(' '))).stdout
        };

        assert_eq!(
            shell(&lab, &format!("{curl} --cacert {trusted}")).code == Some(0),
            curl_accepts,
            "{case}"
        );
        let opened = in_a_cell("");
        assert!(opened.contains(said), "{case}: {opened}");
        if curl_accepts && said != "s_server" {
            assert!(
                opened.contains("`inspect = false`") && in_a_cell("inspect = false").contains("s_server"),
                "{case}"
            );
        }
    }
}

cellgate_lab::tests![each_server_is_trusted_or_refused_for_its_true_cause];
