// An OpenID provider on port 9443 whose refresh tokens are good once.
// It writes one to `refresh-token`, as if a user had signed in.
import { readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:https";

const [library, certificate, key, secret] = process.argv.slice(2);
const { default: Provider } = await import(library);

const client = (client_id, token_endpoint_auth_method) => ({
  client_id,
  client_secret: secret,
  token_endpoint_auth_method,
  grant_types: ["authorization_code", "client_credentials", "refresh_token"],
  redirect_uris: ["https://app.test/back"],
});
const provider = new Provider("https://login.test:9443", {
  clients: [client("basic", "client_secret_basic"), client("body", "client_secret_post")],
  features: { clientCredentials: { enabled: true }, introspection: { enabled: true } },
  scopes: ["openid", "offline_access", "read"],
  rotateRefreshToken: true,
});

const scope = "openid offline_access";
const grant = new provider.Grant({ accountId: "owner", clientId: "basic" });
grant.addOIDCScope(scope);
const token = new provider.RefreshToken({
  accountId: "owner",
  client: await provider.Client.find("basic"),
  grantId: await grant.save(),
  gty: "authorization_code",
  scope,
});
writeFileSync("refresh-token", await token.save());

createServer({ cert: readFileSync(certificate), key: readFileSync(key) }, provider.callback()).listen(9443);
