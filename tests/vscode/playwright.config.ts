import { defineConfig } from "@playwright/test";

export default defineConfig({
  testMatch: ["*.journey.ts", "*.test.ts"],
  outputDir: "../../test-results/vscode-failures",
  reporter: "list",
  workers: 1,
  forbidOnly: Boolean(process.env.CI),
  // Generous, for a machine that runs other tests meanwhile.
  timeout: 600_000,
  expect: { timeout: 180_000 },
  use: {
    actionTimeout: 90_000,
    viewport: { width: 1440, height: 900 },
    screenshot: "only-on-failure",
    launchOptions: {
      executablePath: process.env.CHROMIUM,
      args: [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
      ],
    },
  },
});
