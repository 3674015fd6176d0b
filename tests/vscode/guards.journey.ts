import { expect } from "@playwright/test";
import { chmodSync, existsSync } from "node:fs";
import * as path from "node:path";
import { test } from "./editor";

test("an untrusted workspace runs nothing, and an interpreter that is too old is named", async ({
  editor,
  page,
}) => {
  const folder = editor.project({
    ".venv/bin/python": '#!/bin/sh\ntouch "$0.ran"\necho Python 3.8.18\n',
    "ds_config.json": { train_batch_size: 8, zero_optimization: { stage: 2 } },
    "train.py": "print('hello')\n",
  });
  const python = path.join(folder, ".venv/bin/python");
  chmodSync(python, 0o755);

  await editor.openUntrusted(folder);
  await editor.openFile("ds_config.json");
  await editor.command("DeepSpeed: Show logs");
  await expect(page.locator(".output-view")).toContainText(/language\sserver\sdid\snot\sstart.*not\strusted/);
  await editor.screenshot("untrusted");
  expect(existsSync(`${python}.ran`)).toBe(false);

  await editor.trust();
  await editor.openFile("train.py");
  await page.keyboard.press("F5");
  const message = editor.notification(
    `${python} (from the workspace's environment) is Python 3.8.18, which is too old`,
  );
  await expect(message.getByRole("button", { name: "Show logs" })).toBeVisible();
  await editor.screenshot("old-interpreter");
  expect(existsSync(`${python}.ran`)).toBe(true);
  await editor.expectNoSession();
});
