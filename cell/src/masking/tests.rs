use std::path::Path;

use super::*;

const KEY: &str = "sk-declared-0123456789abcdef:x";
const PLACEHOLDER: &str = "the-placeholder";

fn masked(path: &str, text: &str) -> String {
    let declared = |text: &[u8]| match text {
        b"short" => Some(PLACEHOLDER.into()),
        _ => text.contains_str(KEY).then(|| text.replace(KEY, PLACEHOLDER)),
    };
    let masker = Masker::new(Some(Arc::new(declared)), vec![PLACEHOLDER.into()]);
    let path = Path::new(path);
    let format = Format::of(path.parent().unwrap(), path.file_name().unwrap()).unwrap();
    masker.mask(format, text.as_bytes()).map_or(text.into(), |masked| String::from_utf8(masked).unwrap())
}

/// What stands between `«` and `»` must become filler, and all else must stay.
#[track_caller]
fn check(path: &str, marked: &str) {
    let parts = || marked.split(['«', '»']);
    let fill = |(at, part): (usize, &str)| if at % 2 == 1 { filler(part.as_bytes()) } else { part.into() };
    let expected: Vec<u8> = parts().enumerate().flat_map(fill).collect();
    assert_eq!(masked(path, &parts().collect::<String>()), expected.to_str().unwrap());
}

#[test]
fn a_dotenv_file_loses_its_credentials_and_nothing_else() {
    check(
        "app/.env.local",
        "\u{feff}FIRST_TOKEN=«abc123»\r\nPORT=3000\nexport STRIPE_SECRET_KEY = \"«two \\\" words»\" # live\n\
         # OLD_API_KEY=«0ld»\nDB_PASSWORD=«1234»\nMAX_TOKENS=4096\nTOKEN_LIMIT=500\nAUTH_ENABLED=true\n\
         TOKEN_URL=https://login.test/token\nSSH_KEY=~/.ssh/id\nAPI_KEY=\nKEY=${OTHER}\nEMPTY_KEY= # later\n\
         DATABASE_URL=postgres://app:«p@ss»@db:5432/app?sslmode=require\nPGPASSWORD='«it is #1»'\n\
         SQL=Server=db;Password=«hunter2»;Port=1\nHOOK=https://x.test/?a=1&token=«t0k»&b=2\n\
         NEXT_PUBLIC_MAP_KEY=pk.123\nPLAIN=«ghp_0123456789abcdefghij»\nKEYBOARD=us\nTITLE=it's fine\n\
         ODD=«Zx81Qw7Lm2Np4Rt6Vy9Ab3Cd5Ef0Gh1J»\nGIT_SHA=0123456789abcdef0123456789abcdef01234567\n\
         JWT_PRIVATE_KEY=\"«line one\nline two»\"\nLAST=1",
    );
}

#[test]
fn a_declared_value_becomes_its_placeholder_under_any_name() {
    let text = format!("A={KEY}\nAPI_KEY=\"{KEY}\"\nB=short\nC=shorter\n# was {KEY}\nAUTH=Bearer {KEY}\n");
    let expected = text.replace(KEY, PLACEHOLDER).replace("=short\n", &format!("={PLACEHOLDER}\n"));
    assert_eq!(masked(".env", &text), expected);
    assert_eq!(masked(".env", &expected).lines().nth(1), expected.lines().nth(1));
    assert_eq!(masked(".env.example", &format!("A={KEY}\nKEY=yours")), format!("A={PLACEHOLDER}\nKEY=yours"));
    assert!(!masked(".env", &format!("KEYS={KEY},another")).contains("another"));
}

#[test]
fn the_usual_credential_files_are_understood() {
    check(
        ".npmrc",
        "registry=https://npm.test/\n//npm.test/:_authToken=«abc»\n//b.test/:_authToken=${NPM}\n",
    );
    check(".npmrc", "_auth=«dTpw»\n//npm.test/:_password=«cA==»\nalways-auth=true\n");
    check(".netrc", "machine a.test login me password «pw»\nmachine b.test\n  password \"«p w»\"\n");
    check(".pypirc", "[pypi]\nusername = __token__\npassword = «pypi-abc»\n");
    check(".pgpass", "db:5432:*:app:«p\\:w»\n");
    check(".git-credentials", "https://me:«pw»@forge.test\n");
    check(
        ".aws/credentials",
        "[default]\naws_access_key_id = AKIA1\naws_secret_access_key = «/a+b»\nregion = x\n",
    );
    check(".kube/config", "users:\n- name: a\n  user:\n    client-key-data: «TFM=»\n    token: «t»\n");
    check("gh/hosts.yml", "github.com:\n    oauth_token: «gho_1»\n    user: me\n");
    check(".docker/config.json", r#"{"auths":{"r.test":{"auth":"«dTpw»"}},"credsStore":"pass"}"#);
    check(".m2/settings.xml", "<server><id>a</id><password>«pw»</password></server>");
    check(".vault-token", "«hvs.short»");
    check(
        ".claude/.credentials.json",
        r#"{"claudeAiOauth":{"accessToken":"«a»","refreshToken":"«r»","expiresAt":17,"scopes":["user:inference"]}}"#,
    );
    check(
        ".codex/auth.json",
        "{\n \"OPENAI_API_KEY\": null,\n \"tokens\": {\n  \"id_token\": \"«i»\"\n }\n}",
    );
    check(
        ".mcp.json",
        r#"{"args":["--api-key", "«k»"],"headers":{"Authorization":"«Bearer b»"},"env":{"A":"b"}}"#,
    );
}

#[test]
fn a_private_key_loses_its_body_and_a_certificate_stays() {
    let body = "QUJD".repeat(16);
    let key =
        format!("-----BEGIN OPENSSH PRIVATE KEY-----«\n{body}\n{body}\n»-----END OPENSSH PRIVATE KEY-----\n");
    let certificate = format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n");
    for path in ["id_ed25519", "tls/server.pem", ".ssh/work", "deploy_key"] {
        check(path, &format!("{key}{certificate}"));
    }
}

#[test]
fn a_login_is_taken_out_of_gits_settings() {
    let settings = |login: &str, header: &str| {
        format!(
            "[remote \"origin\"]\n\turl = https://{login}forge.test/a.git\n\tpushurl = ssh://git@forge.test/a\n\
             [remote \"b\"]\n\turl = https://me@forge.test/b\n[http \"https://forge.test/\"]\n{header}\
             [user]\n\tsigningKey = ABCD\n[credential]\n\thelper = store\n"
        )
    };
    for login in ["x-access-token:t0ken@", "0123456789abcdef01234567@", &format!("me:{KEY}@")] {
        let text = settings(login, "\textraheader = AUTHORIZATION: basic dTpw\n");
        assert_eq!(masked(".gitconfig", &text), settings("", ""));
    }
    check(".gitconfig", "[github]\n\ttoken = «t»\n");
}

#[test]
fn a_file_whose_values_cannot_be_found_is_masked_whole() {
    assert_eq!(masked(".env", "K\0E\0Y\0=\0v\0"), "xxxxxxxxxx");
    assert_eq!(masked(".env.swp", "b0VIM\0KEY=v"), "xxxxxxxxxxx");
}

#[test]
fn ordinary_files_are_not_taken_for_credential_files() {
    for name in
        ["main.rs", "environment.ts", ".env.d.ts", "config", "settings.json", "keyboard", "id_rsa.pub"]
    {
        assert_eq!(Format::of("src".as_ref(), name.as_ref()), None, "{name}");
    }
}
