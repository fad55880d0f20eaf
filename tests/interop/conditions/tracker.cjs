// Tries three calls with each generation of the TypeScript SDK, over each HTTP transport.
const first = {
  ...require("@modelcontextprotocol/sdk/client/index.js"),
  ...require("@modelcontextprotocol/sdk/client/sse.js"),
  ...require("@modelcontextprotocol/sdk/client/streamableHttp.js"),
};
const second = require("@modelcontextprotocol/client");

async function main() {
  for (const sdk of [first, second]) {
    for (const transport of [
      new sdk.StreamableHTTPClientTransport(new URL("https://mcp.test:8443/stream/mcp")),
      new sdk.SSEClientTransport(new URL("https://mcp.test:8443/old/sse")),
    ]) {
      const client = new sdk.Client({ name: "agent", version: "1" });
      await client.connect(transport);
      console.log((await client.listTools()).tools.map((tool) => tool.name).join(" "));
      for (const [name, project] of [["get_issue", "widgets"], ["get_issue", "payroll"], ["delete_project", "widgets"]]) {
        const result = await client.callTool({ name, arguments: { project } });
        console.log(String(result.isError), result.content[0].text);
      }
      await client.close();
    }
  }
}

main();
